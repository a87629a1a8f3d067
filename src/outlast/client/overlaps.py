"""Restoring in place when parts of the state share memory.

`previous = current` at the start of a program makes two keys one array, though they differ by the first save.
Writing both would silently give each the second's values. Views that still agree are left as views.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple


class Target(NamedTuple):
    start: int
    end: int
    write: Callable[[], object]
    is_right: Callable[[], bool]


class Written:
    def __init__(self) -> None:
        # Stretches of memory that do not touch, in order, each with the targets that lie in it.
        self._stretches: list[tuple[int, int, list[Target]]] = []

    def write(self, target: Target) -> bool:
        """False, with nothing changed, if it cannot hold its values beside those written before."""
        first = bisect_left(self._stretches, target.start + 1, key=lambda stretch: stretch[1])
        last = bisect_left(self._stretches, target.end, key=lambda stretch: stretch[0])
        near = [each for _, _, members in self._stretches[first:last] for each in members]
        target.write()
        if spoiled := [
            each for each in near if each.start < target.end and target.start < each.end and not each.is_right()
        ]:
            for each in spoiled:
                each.write()
            return False
        if target.start < target.end:
            near.append(target)
            self._stretches[first:last] = [(min(each.start for each in near), max(each.end for each in near), near)]
        return True
