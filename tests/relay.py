"""A TCP relay on loopback that can be slowed, silenced and cut."""

import contextlib
import socket
import threading
import time


class Relay:
    """Forwards `self.address` to a loopback port."""

    def __init__(self, port, bytes_a_second=None):
        self.forwarded = 0
        self._port, self._rate = port, bytes_a_second
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._sockets, self._flowing = [], threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """Packets vanish, and no one is told."""
        self._flowing.clear()

    def restore(self):
        """Old connections are broken, and new ones work."""
        self._break(self._sockets[:])
        self._flowing.set()

    def close(self):
        self._break([self._server, *self._sockets])

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self._flowing.is_set():
                    time.sleep(len(data) / self._rate if self._rate else 0)
                    sink.sendall(data)
                    self.forwarded += len(data)
        if self._flowing.is_set():
            self._break([source, sink])

    def _break(self, sockets):
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
            with contextlib.suppress(ValueError):
                self._sockets.remove(each)
