"""The process behind `relay.Relay`, which documents the controls."""

import asyncio
import collections
import contextlib
import ctypes
import json
import os
import select
import selectors
import signal
import socket
import struct
import sys

CLOSE = None
SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27


class PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a timeout up to whole milliseconds; select() on its descriptor doesn't."""

    def select(self, timeout=None):
        if timeout != 0:
            select.select([self], [], [], timeout)
        return super().select(0)


class End(asyncio.Protocol):
    """One of a flow's two sockets, with what waits to be written to it."""

    def __init__(self, flow):
        self.flow = flow
        self.transport = None
        self.outbox = collections.deque()
        self.timer = None

    def send(self, data, delay=0):
        loop = asyncio.get_running_loop()
        self.outbox.append((loop.time() + delay, data))
        self.flush()

    def flush(self):
        loop = asyncio.get_running_loop()
        if self.timer:
            self.timer.cancel()
        while self.outbox and self.transport and not self.flow.silent:
            due, data = self.outbox[0]
            if due > loop.time():
                self.timer = loop.call_at(due, self.flush)
                return
            self.outbox.popleft()
            if data is CLOSE:
                self.transport.close()
            elif not self.transport.is_closing():
                self.transport.write(data)

    def reset(self):
        if self.transport and not self.transport.is_closing():
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()


class ClientEnd(End):
    def connection_made(self, transport):
        self.transport = transport
        self.flow.relay.admit(self.flow)

    def data_received(self, data):
        self.flow.awaits_answer = True
        self.flow.server.send(data)

    def eof_received(self):
        # connection_lost comes a turn later, when the client's next flow may have been counted.
        self.flow.relay.open.discard(self.flow)

    def connection_lost(self, exc):
        self.flow.relay.open.discard(self.flow)
        self.flow.server.send(CLOSE)


class ServerEnd(End):
    def connection_made(self, transport):
        self.transport = transport
        self.flush()

    def data_received(self, data):
        flow = self.flow
        flow.relay.round_trips += flow.awaits_answer
        flow.awaits_answer = False
        flow.client.send(data, flow.relay.reply_delay)

    def connection_lost(self, exc):
        self.flow.client.send(CLOSE, self.flow.relay.reply_delay)


class Flow:
    def __init__(self, relay):
        self.relay = relay
        self.client, self.server = ClientEnd(self), ServerEnd(self)
        self.awaits_answer = False
        self.silent = False
        self.audible = asyncio.Event()
        self.dialing = None

    async def dial(self, target, delay):
        await asyncio.sleep(delay)
        while self.silent:
            await self.audible.wait()
        try:
            await asyncio.get_running_loop().create_connection(lambda: self.server, *target)
        except OSError:
            self.client.reset()

    def silence(self):
        self.silent = True
        self.audible.clear()

    def resume(self):
        self.silent = False
        self.audible.set()
        self.client.flush()
        self.server.flush()

    def cut(self):
        self.dialing.cancel()
        self.client.reset()
        self.server.reset()


class Relay:
    def __init__(self, address, target):
        self.address, self.target = address, target
        self.listener = None
        self.open = set()
        self.dropping = []
        self.silenced = set()  # Their server's end outlives the client's.
        self.silence_new = False
        self.reply_delay = self.connect_delay = 0
        self.round_trips = self.accepted = self.peak_flows = 0

    def admit(self, flow):
        self.open.add(flow)
        self.accepted += 1
        self.peak_flows = max(self.peak_flows, len(self.open))
        if self.silence_new:
            self.silenced.add(flow)
            flow.silence()
        flow.dialing = asyncio.create_task(flow.dial(self.target, self.connect_delay))

    async def obey(self, reader, writer):
        name, *arguments = json.loads(await reader.readline())
        writer.write(json.dumps(await getattr(self, f"do_{name}")(*arguments)).encode() + b"\n")
        writer.close()

    async def do_delay(self, seconds):
        self.reply_delay = seconds

    async def do_delay_connects(self, seconds):
        self.connect_delay = seconds

    async def do_silence(self, new_flows_too):
        self.silence_new = new_flows_too
        self.silenced |= self.open
        for flow in self.silenced:
            flow.silence()

    async def do_drop_packets(self):
        # One instruction of a packet filter: return 0, which keeps none of the packet.
        program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        for flow in self.open:
            sock = flow.client.transport.get_extra_info("socket")
            sock.setsockopt(
                socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
            )
            self.dropping.append(sock)
        await self.do_silence(False)

    async def do_stop_reading(self):
        for flow in self.open:
            flow.client.transport.pause_reading()

    async def do_refuse(self):
        self.listener.close()

    async def do_heal(self):
        self.silence_new = False
        self.reply_delay = self.connect_delay = 0
        while self.dropping:
            with contextlib.suppress(OSError):  # The flow has been closed.
                self.dropping.pop().setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
        for flow in self.open:
            flow.client.transport.resume_reading()
        while self.silenced:
            self.silenced.pop().resume()
        if self.listener is None or not self.listener.is_serving():
            self.listener = await asyncio.get_running_loop().create_server(
                lambda: Flow(self).client, *self.address, backlog=1024
            )

    async def do_cut(self):
        for flow in self.open | self.silenced:
            flow.cut()
        self.silenced.clear()
        await asyncio.sleep(0)  # Transports close their sockets on the next turn.

    async def do_retarget(self, host, port):
        self.target = (host, port)

    async def do_counters(self):
        return {
            "round_trips": self.round_trips,
            "accepted": self.accepted,
            "open_flows": len(self.open),
            "peak_flows": self.peak_flows,
        }


async def serve(parent, address, target):
    relay = Relay(address, target)
    await relay.do_heal()
    control = await asyncio.start_server(relay.obey, address[0], 0)
    print(control.sockets[0].getsockname()[1], flush=True)
    while os.getppid() == parent:
        await asyncio.sleep(0.2)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends us in good order.
    asyncio.SelectorEventLoop(PreciseSelector()).run_until_complete(serve(*json.loads(sys.argv[1])))
    os._exit(0)  # Open flows would only print warnings.
