"""The same figures from a CSV file of events, for jobs and machines that outlast did not run."""
