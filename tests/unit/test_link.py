"""What a link makes of connections that arrive out of turn."""

import asyncio
import socket

import pytest
from msgspec import Raw

from outlast.wire import frames
from outlast.wire.link import Link, _Frame


@pytest.mark.parametrize(("second_caller", "heeded"), [("one", 1), ("another", 2)])
def test_an_older_message_on_a_late_connection_is_not_heeded(second_caller, heeded):
    async def call(link, caller, stamp, body):
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(frames.encode(_Frame(stamp, None, Raw(body))))
            theirs.shutdown(socket.SHUT_WR)
            await link.answer(*await asyncio.open_connection(sock=ours), caller)

    async def both():
        link = Link(int, 1.0, list)
        await call(link, "one", 20.0, b"1")
        await call(link, second_caller, 10.0, b"2")
        return link.received

    assert asyncio.run(both()) == heeded
