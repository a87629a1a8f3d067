"""One node: its workers, its heartbeat, and its share of the checkpoint traffic."""
