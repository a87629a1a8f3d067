"""How often to checkpoint."""

import math

# Assumed until a job has a history of its own: seconds between interruptions of one node.
_PRIOR_NODE_MTBI = {"on-demand": 30 * 86400.0, "reserved": 30 * 86400.0, "spot": 12 * 3600.0}


def expected_mtbi(tier: str, nodes: int, uptime: float, interruptions: int) -> float:
    """Mean time between interruptions, from a prior that each one seen pulls towards the job's own rate."""
    rate = nodes / _PRIOR_NODE_MTBI[tier]
    if interruptions:
        rate = max(rate, interruptions / max(uptime, 1.0))
    return 1 / rate


def daly(save_time: float, mtbi: float) -> float:
    """Daly's (2006) higher-order estimate of the best working time between checkpoints."""
    if save_time >= 2 * mtbi:
        return mtbi
    ratio = save_time / (2 * mtbi)
    return math.sqrt(2 * save_time * mtbi) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_time
