"""Slow links between local processes: a TCP relay with a rate limit and a delay."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from scripts.speed.processes import HOST

# Bytes are relayed in pieces that take this long to send.
PIECE_SECONDS = 0.005
# What may queue ahead of a wire, as in a router. Beyond it, TCP holds the sender back.
QUEUE_SECONDS = 0.05
PIECES_IN_FLIGHT = 256
RECEIVE_BUFFER = 1 << 17
WAIT_SECONDS = 10


@dataclass(frozen=True)
class Link:
    """The rate holds in each direction."""

    megabits: float
    round_trip_ms: float

    def __str__(self) -> str:
        return f"{self.megabits:g} Mbit/s, {self.round_trip_ms:g} ms"


class _Wire:
    """One direction of a link. Connections that share it share its rate."""

    def __init__(self, link: Link) -> None:
        self._rate, self._delay = link.megabits * 1e6 / 8, link.round_trip_ms / 2000
        self._free_at = 0.0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        now = asyncio.get_running_loop().time
        flying: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(PIECES_IN_FLIGHT)

        async def deliver() -> None:
            while True:
                due, piece = await flying.get()
                await asyncio.sleep(due - now())
                if not piece:
                    return writer.write_eof()
                writer.write(piece)
                await writer.drain()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(deliver())
            while True:
                piece = b""
                # What a sender wrote before it vanished still arrives.
                with suppress(ConnectionError):
                    piece = await reader.read(int(self._rate * PIECE_SECONDS))
                self._free_at = max(now(), self._free_at) + len(piece) / self._rate
                await flying.put((self._free_at + self._delay, piece))
                if not piece:
                    return
                await asyncio.sleep(self._free_at - QUEUE_SECONDS - now())


class Relay:
    def __init__(self, link: Link, loop: asyncio.AbstractEventLoop) -> None:
        self._link, self._loop = link, loop
        self._wires: dict[tuple[str, str], _Wire] = {}
        self.servers: list[asyncio.Server] = []

    def port(self, caller: str, callee: str, real_port: int) -> int:
        """The port at which `caller` reaches `callee` over their link."""
        out, back = (
            self._wires.setdefault(ends, _Wire(self._link))
            for ends in ((caller, callee), (callee, caller))
        )
        listener = socket.create_server((HOST, 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        serving = asyncio.start_server(partial(_join, real_port, out, back), sock=listener)
        self.servers.append(
            asyncio.run_coroutine_threadsafe(serving, self._loop).result(WAIT_SECONDS)
        )
        return listener.getsockname()[1]


async def _join(
    port: int, out: _Wire, back: _Wire, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    writers = [writer]
    try:
        far_reader, far_writer = await asyncio.open_connection(HOST, port)
        writers.append(far_writer)
        for end in (each.get_extra_info("socket") for each in writers):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        carrying = out.carry(reader, far_writer), back.carry(far_reader, writer)
        await asyncio.gather(*carrying, return_exceptions=True)
    except (OSError, asyncio.CancelledError):
        pass
    finally:
        for each in writers:
            each.close()


@contextmanager
def relaying(link: Link | None) -> Iterator[Relay | None]:
    """A relay on a thread of its own, or None for plain loopback."""
    if link is None:
        yield None
        return
    runner, over = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
    relay = Relay(link, loop := runner.get_loop())

    def serve() -> None:
        with runner:
            runner.run(over.wait())
            for server in relay.servers:
                server.close()

    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield relay
    finally:
        loop.call_soon_threadsafe(over.set)
        thread.join(WAIT_SECONDS)
