"""Lists of hosts as clusters write them: `gpu[01-03,07],login`."""

import re

MOST = 100_000
_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]")


def names(text: str) -> list[str]:
    """Raises ValueError for a range that is empty or far too long."""
    return [name for word in re.findall(r"(?:\[[^\]\s]*\]|[^\s,])+", text) for name in _expand(word)]


def _expand(word: str) -> list[str]:
    names = [""]
    for at, part in enumerate(_RANGES.split(word)):
        endings = [number for span in part.split(",") for number in _numbers(span)] if at % 2 else [part]
        if len(names) * len(endings) > MOST:
            raise ValueError(f"{word} stands for more than {MOST:,} hosts")
        names = [name + ending for name in names for ending in endings]
    return names


def _numbers(span: str) -> list[str]:
    first, _, last = span.partition("-")
    if not 0 < len(numbers := range(int(first), int(last or first) + 1)) <= MOST:
        raise ValueError(f"[{span}] is no range of up to {MOST:,} hosts")
    return [str(number).zfill(len(first)) for number in numbers]
