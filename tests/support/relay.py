"""A TCP relay that a test can slow down, silence, cut or point elsewhere."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.process import HOST, free_port


class Relay:
    """Forwards `self.port` to a server. Every control returns once it is in effect.

    It runs in its own process and leaves no thread or descriptor in this one, so the controls
    work from any thread, greenlet or forked child.
    """

    host = HOST

    def __init__(self, host, port):
        self.port = free_port()
        self._owner = os.getpid()
        script = Path(__file__).with_name("relay_process.py")
        arguments = json.dumps([self._owner, [self.host, self.port], [host, port]])
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        with self._process.stdout as output:
            self._control_port = int(output.readline())

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        if os.getpid() == self._owner:
            self._process.kill()
            self._process.wait()

    def delay(self, round_trip_seconds):
        """Hold back everything that the server sends by this long."""
        self._call("delay", round_trip_seconds)

    def delay_connects(self, seconds):
        """Accept new flows, but wait this long before passing them on."""
        self._call("delay_connects", seconds)

    def silence_open(self):
        """Open flows stay open but carry nothing, not even a close. New ones work."""
        self._call("silence", False)

    def silence_all(self):
        """Silence new flows too. Then `silence_open()` lets only later ones through."""
        self._call("silence", True)

    def drop_packets(self):
        """Like `silence_open`, but the relay's host doesn't even acknowledge. Linux only."""
        self._call("drop_packets")

    def stop_reading(self):
        """As a live server that is busy: open flows fill up, but are still acknowledged."""
        self._call("stop_reading")

    def refuse(self):
        """Refuse new flows. Open ones go on."""
        self._call("refuse")

    def heal(self):
        """End silence, refusal and delays. Silenced flows deliver what they held back."""
        self._call("heal")

    def cut(self):
        """Reset every open flow, at both ends."""
        self._call("cut")

    def retarget(self, host, port):
        """Send new flows to another server."""
        self._call("retarget", host, port)

    def round_trips(self):
        """How often a server has answered a client, over all flows."""
        return self._call("counters")["round_trips"]

    def accepted(self):
        return self._call("counters")["accepted"]

    def open_flows(self):
        """Flows that are open at the client's end, silenced or not."""
        return self._call("counters")["open_flows"]

    def peak_flows(self):
        return self._call("counters")["peak_flows"]

    def _call(self, *command):
        with socket.create_connection((self.host, self._control_port), timeout=20) as control:
            control.sendall(json.dumps(command).encode() + b"\n")
            with control.makefile() as reply:
                return json.loads(reply.readline())
