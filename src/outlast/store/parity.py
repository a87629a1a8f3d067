"""Working out the sums of `stripes` on real data, a block at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing

from outlast.format.identity import BLOCK, blocks_in
from outlast.store.stripes import Run, Sum

ReadBlocks = Callable[[Run, range], Iterator[memoryview]]
"""Gives those blocks of the run's file, verified, each valid until the next is asked for."""


def evaluate(sums: Iterable[Sum], read: ReadBlocks) -> Iterator[memoryview]:
    """The sums one after another, cut into blocks."""
    from outlast.store.kernels import accumulate

    buffer, filled = memoryview(bytearray(BLOCK)), 0
    for left, terms in sums:
        with ExitStack() as stack:
            streams = [_Stream(stack.enter_context(closing(_bytes_of(term.runs, read)))) for term in terms]
            while left:
                target, written = buffer[filled : filled + left], 0
                for term, stream in zip(terms, streams, strict=True):
                    for offset, source in stream.take(len(target)):
                        accumulate(target[offset:], source, term.coefficient, written - offset)
                        written = max(written, offset + len(source))
                target[written:] = bytes(len(target) - written)
                left, filled = left - len(target), (filled + len(target)) % BLOCK
                if not filled:
                    yield buffer
    if filled:
        yield buffer[:filled]


def _bytes_of(runs: list[Run], read: ReadBlocks) -> Generator[memoryview]:
    """Whole blocks are read, since only those can be checked, and then trimmed."""
    for run in runs:
        blocks = range(run.span.start // BLOCK, blocks_in(run.span.stop))
        for number, block in zip(blocks, read(run, blocks), strict=True):
            yield block[max(0, run.span.start - number * BLOCK) : run.span.stop - number * BLOCK]


class _Stream:
    def __init__(self, parts: Iterator[memoryview]) -> None:
        self._parts, self._rest = parts, memoryview(b"")

    def take(self, size: int) -> Iterator[tuple[int, memoryview]]:
        """The next `size` bytes, or as many as there are, in parts with their offsets."""
        offset = 0
        while offset < size and (rest := self._rest or next(self._parts, self._rest)):
            part, self._rest = rest[: size - offset], rest[size - offset :]
            yield offset, part
            offset += len(part)
