"""Telling people what has become of a job, by webhook or by command."""
