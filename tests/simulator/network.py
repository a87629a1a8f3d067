"""Streams between virtual hosts. As with TCP, a cut link delays what was sent, and only a live host can refuse."""

import asyncio
import contextvars
from collections import deque
from itertools import count
from types import SimpleNamespace

from simulator.kernel import current

_RETRANSMIT = 0.2


class Network:
    def __init__(self, loop, hosts, delay):
        self._loop, self._hosts, self._delay = loop, hosts, delay
        self._listeners, self._ports, self._cuts = {}, count(1000), {}

    def cut(self, one, other, until):
        self._cuts[frozenset((one, other))] = until

    def joins(self, one, other):
        is_cut = self._cuts and self._cuts.get(frozenset((one, other)), 0) > self._loop.now
        return one.is_up and other.is_up and not is_cut

    def listen(self, key, serve):
        self._listeners[key] = current(), serve

    def listener(self, key):
        process, _ = self._listeners.get(key, (None, None))
        return process if process and process.is_alive else None

    def door(self, host, _):
        async def serve_tls(_, answer):
            self.listen((host, port), answer)
            await asyncio.Event().wait()

        port = next(self._ports)
        return SimpleNamespace(port=port, serve_tls=serve_tls)

    async def open_connection(self, host, port, **_):
        await asyncio.sleep(self._delay())
        while not self.joins(current().host, self._hosts[host]):
            await asyncio.sleep(_RETRANSMIT)
        return self.connect((host, port))

    def connect(self, key):
        if not (server := self.listener(key)):
            raise ConnectionRefusedError("nothing listens there")
        ours, theirs = asyncio.StreamReader(), asyncio.StreamReader()
        serving = self._listeners[key][1](theirs, _Writer(self, server, current(), theirs, ours))
        self._loop.create_task(serving, context=server.context.copy())
        return ours, _Writer(self, current(), server, ours, theirs)


class _Writer:
    def __init__(self, network, sender, receiver, own_reader, far_reader):
        self._network, self._sender, self._receiver = network, sender, receiver
        self._own_reader, self._far_reader = own_reader, far_reader
        self._waiting, self._is_closed, self.transport = deque(), False, self
        sender.on_death.append(self.close)

    def write(self, data):
        if not self._is_closed:
            self._waiting.append(data)
            if len(self._waiting) == 1:
                self._deliver_after(self._network._delay())

    async def drain(self):
        pass

    def close(self):
        if self._sender.host.is_up:
            self.write(None)
        self._is_closed = True
        self._own_reader.feed_eof()

    abort = close

    def _deliver_after(self, delay):
        self._network._loop.call_later(delay, self._deliver, context=contextvars.Context())

    def _deliver(self):
        if not self._receiver.is_alive or not self._sender.host.is_up:
            return
        if not self._network.joins(self._sender.host, self._receiver.host):
            self._deliver_after(_RETRANSMIT)
            return
        while self._waiting:
            if (data := self._waiting.popleft()) is None:
                self._far_reader.feed_eof()
            elif not self._far_reader._eof:
                self._far_reader.feed_data(data)
