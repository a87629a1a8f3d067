"""The thread that makes the back end's calls."""

import asyncio
from types import SimpleNamespace

from outlast.backends.base import Allocation, Request
from outlast.control.eyes import Provider


def test_what_was_absent_is_unknown_after_a_request_with_no_reply():
    def request(_):
        raise TimeoutError("no reply")

    async def ask():
        changed = asyncio.Event()
        backend = SimpleNamespace(
            poll_intervals=(1, 1), observe=lambda name: Allocation(name, "ABSENT"), request=request
        )
        provider, seen = Provider(backend, changed.set), []
        running = asyncio.create_task(provider.run())
        for call in (None, Request("a", 1, 1)):
            provider.want("a", call)
            await changed.wait()
            changed.clear()
            seen.append(provider.allocation)
        running.cancel()
        return seen

    assert asyncio.run(ask()) == [Allocation("a", "ABSENT"), None]
