"""`python -m rollq.local.fake_redis SOCKET`: the private server of a machine without redis-server."""

import select
import socket
import sys
from typing import Any

from fakeredis import TcpFakeServer


class _PatientSocket(socket.socket):
    """fakeredis makes its sockets non-blocking, and would drop a client whose reply outgrows the buffer."""

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            select.select([], [self], [])
            rest = rest[self.send(rest, flags) :]


class _UnixServer(TcpFakeServer):
    address_family = socket.AF_UNIX
    request_queue_size = 128

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        # fakeredis tells clients apart by their addresses, and those of a Unix socket have none.
        connection = _PatientSocket(fileno=self.socket.accept()[0].detach())
        return connection, ("local", next(self.client_ids))


if __name__ == "__main__":
    _UnixServer(sys.argv[1]).serve_forever()  # type: ignore[arg-type]
