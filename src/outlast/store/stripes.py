"""Which blocks of a group's pieces go into which parity, and how to get a lost one back. No I/O.

A member's pieces, each padded to whole blocks, form one stream, cut into `data` chunks of equal length.
A group of n members has n stripes. Stripe s keeps its parity on members s, s+1, ... and takes chunk j from
the j-th member after those. A stripe thus touches no member twice, and every member does the same work.
"""

from collections.abc import Callable
from typing import NamedTuple

from outlast.format.identity import BLOCK, Group, Piece, blocks_in, parity_name
from outlast.store import galois


class Run(NamedTuple):
    """Consecutive blocks of one stored file. `piece` is None for parity."""

    name: str
    piece: Piece | None
    member: int
    blocks: range


class Term(NamedTuple):
    """A coefficient, and the blocks it multiplies. Past the last of them are zeros."""

    coefficient: int
    runs: list[Run]


class Sum(NamedTuple):
    """How to make `rows` blocks, one after another."""

    rows: int
    terms: list[Term]


class Stripes:
    def __init__(self, group: Group) -> None:
        self.group, self._key, self._count = group, group.key, len(group.members)
        longest = max(sum(piece.blocks for piece in member) for member in group.members)
        self._rows = -(-longest // group.data)

    def kept_by(self, member: int) -> list[tuple[int, int]]:
        """The stripe and index of each parity chunk that a member keeps."""
        return [((member - index) % self._count, index) for index in range(self.group.parity)]

    def parity_size(self, stripe: int) -> int:
        """Parity ends where the longest of its chunks does, so small and empty pieces cost little."""
        ends = [0]
        for chunk in range(self.group.data):
            if runs := self._runs(stripe, chunk, range(self._rows)):
                last = runs[-1]
                assert last.piece
                padding = max(0, last.blocks.stop * BLOCK - last.piece.size)
                ends.append(sum(len(run.blocks) for run in runs) * BLOCK - padding)
        return max(ends)

    def encoding(self, stripe: int, index: int) -> Sum:
        rows = range(blocks_in(self.parity_size(stripe)))
        factors = self._generator_row(self.group.data + index)
        return Sum(len(rows), [Term(factor, self._runs(stripe, j, rows)) for j, factor in enumerate(factors)])

    def rebuilding(self, piece: Piece, available: Callable[[str], bool]) -> list[Sum] | None:
        """The sums that give a piece's blocks in order, or None if too much is missing."""
        member = next(i for i, pieces in enumerate(self.group.members) if piece in pieces)
        pieces = self.group.members[member]
        start = sum(earlier.blocks for earlier in pieces[: pieces.index(piece)])
        sums = []
        for chunk in range(self.group.data):
            rows = _overlap(range(start, start + piece.blocks), chunk * self._rows, self._rows)
            if not rows:
                continue
            stripe = (member - self.group.parity - chunk) % self._count
            others = [s for s in range(self.group.data + self.group.parity) if s != chunk]
            runs = {symbol: self._runs(stripe, symbol, rows) for symbol in others}
            chosen = [s for s in others if all(available(run.name) for run in runs[s])][: self.group.data]
            if len(chosen) < self.group.data:
                return None
            factors = galois.invert([self._generator_row(symbol) for symbol in chosen])[chunk]
            sums.append(Sum(len(rows), [Term(f, runs[s]) for f, s in zip(factors, chosen, strict=True) if f]))
        return sums

    def file_names(self) -> list[str]:
        pieces = [piece.name for member in self.group.members for piece in member]
        kept = [chunk for member in range(self._count) for chunk in self.kept_by(member)]
        return pieces + [parity_name(self._key, *chunk) for chunk in kept]

    def _generator_row(self, symbol: int) -> list[int]:
        chunks = range(self.group.data)
        if symbol in chunks:
            return [int(chunk == symbol) for chunk in chunks]
        return [1 if self.group.code == "xor" else galois.inverse(symbol ^ chunk) for chunk in chunks]

    def _runs(self, stripe: int, symbol: int, rows: range) -> list[Run]:
        """Symbols below `data` are chunks; the rest are parity."""
        if (index := symbol - self.group.data) >= 0:
            return [Run(parity_name(self._key, stripe, index), None, (stripe + index) % self._count, rows)]
        member = (stripe + self.group.parity + symbol) % self._count
        wanted = range(symbol * self._rows + rows.start, symbol * self._rows + rows.stop)
        runs, start = [], 0
        for piece in self.group.members[member]:
            if blocks := _overlap(wanted, start, piece.blocks):
                runs.append(Run(piece.name, piece, member, blocks))
            start += piece.blocks
        return runs


def _overlap(wanted: range, start: int, length: int) -> range:
    """The part of `wanted` inside a stretch, counted from the stretch's start."""
    return range(max(wanted.start - start, 0), max(min(wanted.stop - start, length), 0))
