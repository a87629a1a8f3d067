"""Getting at a checkpoint from outside the job."""
