"""Working out the sums of `stripes` on real data, a block at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing

from outlast.format.identity import BLOCK
from outlast.store.stripes import Run, Sum

ReadRun = Callable[[Run], Iterator[memoryview]]
"""Gives verified blocks, each valid until the next is asked for."""


def evaluate(sums: Iterable[Sum], size: int, read: ReadRun) -> Iterator[memoryview]:
    """The blocks of a file of `size` bytes."""
    from outlast.store.kernels import combine

    buffer = memoryview(bytearray(min(BLOCK, size)))
    for rows, terms in sums:
        with ExitStack() as stack:
            streams = [(factor, stack.enter_context(closing(_chain(runs, read)))) for factor, runs in terms]
            for _ in range(rows):
                block, size = buffer[:size], size - BLOCK
                row = ((factor, next(stream, None)) for factor, stream in streams)
                combine(block, ((factor, source) for factor, source in row if source is not None))
                yield block


def _chain(runs: list[Run], read: ReadRun) -> Generator[memoryview]:
    for run in runs:
        yield from read(run)
