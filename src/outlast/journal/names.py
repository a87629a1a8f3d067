"""Where a job's durable checkpoints go. A relative location is within the job directory."""

from outlast.spec.model import Spec

OWN_VAULT = "checkpoints"
IMPORTED_VAULT = "imported"
"""Holds the checkpoint that a forked job started from."""


def vault_of(spec: Spec, job: str) -> str | None:
    durable = spec.checkpoint.durable
    if durable in ("auto", "none"):
        return OWN_VAULT if durable == "auto" else None
    return f"{durable.rstrip('/')}/{spec.name}/{job}"
