"""Keeping checkpoints: scratch, parity, durable storage, and the rules of commit and restore."""
