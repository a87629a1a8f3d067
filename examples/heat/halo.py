"""Just enough message passing for a chain of ranks, so that the example needs no MPI."""

import os
import socket
import struct
import time
from itertools import pairwise

import numpy as np

ADDRESS = struct.Struct("!I4sH")


class Ranks:
    def __init__(self):
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.above = self.below = None
        if self.size > 1:
            self._connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))

    def exchange_edges(self, grid):
        """Even ranks deal with the rank below first and odd ones with the rank above, so none waits in a circle."""
        sides = [(self.below, -2, -1), (self.above, 1, 0)]
        for link, edge, halo in reversed(sides) if self.rank % 2 else sides:
            if link and link is self.below:
                link.sendall(grid[edge])
                receive(link, grid[halo])
            elif link:
                receive(link, grid[halo])
                link.sendall(grid[edge])

    def gather(self, band):
        """The bands are passed up the chain; rank 0 ends with all of them."""
        if self.below:
            rows = receive(self.below, np.empty(1, np.int64))[0]
            band = np.vstack([band, receive(self.below, np.empty((rows, band.shape[1])))])
        if self.above:
            self.above.sendall(np.int64(len(band)).tobytes() + band.tobytes())
        return band

    def _connect(self, master):
        """Each rank tells rank 0 where it listens, and learns where the rank below it does."""
        if self.rank == 0:
            with socket.create_server(master) as server:
                callers = [server.accept()[0] for _ in range(self.size - 1)]
            calls = sorted((bytes(receive(each, bytearray(ADDRESS.size))), each) for each in callers)
            for (_, caller), (address, _) in pairwise(calls):
                caller.sendall(address)
            below = calls[0][0]
        else:
            with dial(master) as hub, socket.create_server((hub.getsockname()[0], 0)) as server:
                host, port = server.getsockname()
                hub.sendall(ADDRESS.pack(self.rank, socket.inet_aton(host), port))
                below = receive(hub, bytearray(ADDRESS.size)) if self.rank < self.size - 1 else None
                self.above = server.accept()[0]
        if below:
            _, host, port = ADDRESS.unpack(below)
            self.below = dial((socket.inet_ntoa(host), port))
        for link in filter(None, (self.above, self.below)):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def dial(address):
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.02)


def receive(link, buffer):
    view = memoryview(buffer).cast("B")
    while view:
        if not (count := link.recv_into(view)):
            raise SystemExit("a neighbouring rank has gone")
        view = view[count:]
    return buffer
