"""Events in, figures out: where a job's time went, and how often it should checkpoint."""
