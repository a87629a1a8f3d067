"""A JobSet whose pods run the agent, with the controller in a pod of its own and the job directory on a volume."""
