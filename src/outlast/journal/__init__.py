"""What a job directory holds: the journal, the lease and the inbox."""
