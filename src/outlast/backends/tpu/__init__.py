"""Cloud TPU: an allocation is a queued resource, and its workers are reached over SSH."""
