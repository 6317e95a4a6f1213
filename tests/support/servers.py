"""Real Redis servers on loopback, and a proxy that breaks or slows connections."""

import asyncio
import contextlib
import itertools
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

import redis

import tests.support.tools  # noqa: F401 (it extends PATH)

# The kernel may give a port of its own range to someone else before a server binds it, so these lie below that range.
# They are shuffled, so that two runs on one machine seldom meet.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def free_port():
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


class RedisServer:
    def __init__(self, folder, *options, program="redis-server", config=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        binary = shutil.which(program)
        assert binary, f"{program} is not on PATH; `make setup` installs it"
        own = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder, "--logfile", "redis.log"]
        # rollq refuses a Redis that keeps nothing. A Sentinel, which has a `config`, takes no such options.
        own += [] if config else ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        self._command = [binary, *([config] if config else []), *own, *options]
        self.admin = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)
        self.start()

    def start(self):
        self.process = subprocess.Popen([str(part) for part in self._command])
        deadline = time.monotonic() + 60
        while True:
            try:
                self.admin.ping()
                return
            except redis.AuthenticationError:
                return
            except redis.ConnectionError:
                assert self.process.poll() is None, (self.folder / "redis.log").read_text()
                assert time.monotonic() < deadline, "Redis did not start"
                time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def keys(self, queue):
        prefix = f"rollq:{{{queue}}}:"
        return {key.removeprefix(prefix) for key in self.admin.scan_iter(f"{prefix}*", count=5000)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.kill()


class Proxy:
    """Forwards to a server on loopback. It can cut, refuse or slow connections, or lose one request's reply."""

    def __init__(self, target_port, port=0):
        self._target_port, self.port = target_port, port
        self.bytes_per_second = None
        self.is_down = False
        self.sent = 0
        self._free_at = {True: 0, False: 0}
        self._writers = set()
        self._doomed = None
        self.lost_replies = 0
        self.requests = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    def lose_reply_to(self, request_part, reply_part):
        self._doomed = request_part, reply_part

    async def _connect(self):
        return await asyncio.open_connection("127.0.0.1", self._target_port)

    async def _serve(self, reader, writer):
        writers, last_request = [writer], b""

        async def pump(source, target, is_request):
            nonlocal last_request
            with contextlib.suppress(OSError):
                while data := await source.read(1 << 16):
                    if is_request:
                        last_request = data
                        self.requests += 1
                        self.sent += len(data)
                    elif self._doomed and self._doomed[0] in last_request and self._doomed[1] in data:
                        self._doomed, self.lost_replies = None, self.lost_replies + 1
                        break
                    if rate := self.bytes_per_second:
                        # All connections share each direction of the link. A timer that fires late is made up for.
                        free_at = max(self._free_at[is_request], time.monotonic() - 0.01)
                        self._free_at[is_request] = free_at + len(data) / rate
                        await asyncio.sleep(self._free_at[is_request] - time.monotonic())
                    if target.is_closing():
                        break
                    target.write(data)
                    await target.drain()
            for end in writers:
                end.transport.abort()

        try:
            if self.is_down:
                raise ConnectionRefusedError
            upstream_reader, upstream = await self._connect()
        except OSError:
            writer.transport.abort()
            return
        writers.append(upstream)
        self._writers.update(writers)
        # Python 3.11 prints a traceback for a handler that is cancelled as the loop closes.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(pump(reader, upstream, True), pump(upstream_reader, writer, False))
        self._writers.difference_update(writers)


class Balancer(Proxy):
    """It leads each connection to any of several HTTP servers that is up."""

    async def __aenter__(self):
        await super().__aenter__()
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def _connect(self):
        for port in random.sample(self._target_port, len(self._target_port)):
            with contextlib.suppress(ConnectionRefusedError):
                return await asyncio.open_connection("127.0.0.1", port)
        raise ConnectionRefusedError
