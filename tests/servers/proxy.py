"""A TCP proxy on loopback that can stop forwarding, or be slow.

with Proxy(url) as proxy:
    ...  # connect to proxy.url
    proxy.stall()
"""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Link:
    """One client's connection. While it is stalled, both of its ends stay open and no byte is lost."""

    def __init__(self, proxy, client):
        self.proxy, self.client = proxy, client
        self.server = socket.create_connection(proxy.upstream)
        self.to_server, self.to_client = threading.Event(), threading.Event()
        """Set while bytes may pass in that direction."""
        self.ended = threading.Event()
        """Set once the server's end is closed, and all that it sent has been passed on."""

    def start(self):
        for source, sink in ((self.client, self.server), (self.server, self.client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_transit = queue.Queue(64)
            threading.Thread(target=self._receive, args=(source, in_transit), daemon=True).start()
            threading.Thread(target=self._forward, args=(in_transit, sink), daemon=True).start()

    def _receive(self, source, in_transit):
        with suppress(OSError):
            while data := source.recv(65536):
                if source is self.client:
                    self.proxy.inspect(self, data)
                in_transit.put((time.monotonic() + self.proxy.delay / 2, data))
        in_transit.put((0, b""))

    def _forward(self, in_transit, sink):
        is_open = self.to_server if sink is self.server else self.to_client
        data = None
        while data != b"":
            due, data = in_transit.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            is_open.wait()
            with suppress(OSError):
                if not data:
                    sink.shutdown(socket.SHUT_WR)
                    continue
                sink.sendall(data)
                if self.proxy.bytes_per_second:
                    time.sleep(len(data) / self.proxy.bytes_per_second)
        if sink is self.client:
            self.ended.set()

    def stall(self):
        self.to_server.clear()
        self.to_client.clear()

    def resume(self):
        self.to_server.set()
        self.to_client.set()

    def close(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.resume()


class Proxy:
    """It stands before the server that `url` names. Its own `url` differs from that in the port."""

    def __init__(self, url, *, delay=0.0, bytes_per_second=None):
        self.delay = delay
        """Seconds added to each round trip. It may be changed at any time."""
        self.bytes_per_second = bytes_per_second
        """The limit for each connection and direction."""
        self.stalls_new = False
        """Whether new connections are accepted, and then hear nothing."""
        self.links = []
        self.triggered = None
        """The connection that `stall_at` has stalled."""
        self._trigger = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        parts = urlsplit(url)
        self.upstream = (parts.hostname, parts.port)
        login, at, _ = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=f"{login}{at}127.0.0.1:{self.port}").geturl()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for link in self.links:
            link.close()

    def _accept(self):
        with suppress(OSError):  # the listener was closed
            while True:
                client, _ = self._listener.accept()
                try:
                    link = Link(self, client)
                except OSError:  # the server is down
                    client.close()
                    continue
                self.links.append(link)
                if not self.stalls_new:
                    link.resume()
                link.start()

    def stall(self, *, new=False):
        """Stop forwarding on the open connections; with `new`, also on those that follow."""
        self.stalls_new = new
        for link in self.links:
            link.stall()

    def stall_at(self, marker, *, delivered=False, new=False):
        """Stall the next connection whose client sends these bytes.

        With `delivered` the server gets them, and only its answer is held back.
        """
        self._trigger = marker, delivered, new

    def inspect(self, link, data):
        if (trigger := self._trigger) and trigger[0] in data:
            self._trigger = None
            _, delivered, self.stalls_new = trigger
            link.to_client.clear()
            if not delivered:
                link.to_server.clear()
            self.triggered = link

    def resume(self):
        """Forward again, beginning with what was held back."""
        self.stalls_new = False
        for link in self.links:
            link.resume()
