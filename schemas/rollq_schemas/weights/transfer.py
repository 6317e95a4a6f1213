"""What `send_weights` tells the workers in its calls, and the TCP connection that stands in where NCCL cannot go.

vLLM's usual rendezvous is not used, because its store takes anyone and unpickles what it holds. A rank gets a secret
through Redis instead: NCCL's unique id, or the key that the trainer's port asks for.
"""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe

LEFT_OUT = "the transfer went on without this worker, which was too slow; the next will include it"
_CONNECT_SECONDS = 15.0


class GroupBroken(RollqError):
    """The trainer's group has failed, perhaps through another member. What was received before still counts."""


class Plan(Struct, frozen=True):
    """The `start` call. Its answer is a `Gpu`, or None, for each rank."""

    manifest: list[tuple[str, str, tuple[int, ...]]] | None
    """The name, dtype and shape of all that will come, where the trainer knows it in advance."""
    configs: dict[str, bytes]
    aliases: dict[str, str]
    """For each further name of a shared tensor, the name under which it is sent."""


class Gpu(Struct, frozen=True):
    id: str
    nccl: int | None
    """The release of NCCL, which refuses a peer of another. It is None where there is no NCCL."""


class Seat(Struct, frozen=True):
    """One worker's part of the `join` call. The trainer is rank 0."""

    backend: Literal["nccl", "tcp"]
    secret: bytes
    rank_offset: int
    world_size: int
    host: str
    port: int


class Bucket(Struct, frozen=True):
    """The `update` call. After a failure the same bucket comes again, so only the next call confirms it."""

    index: int
    update_info: dict[str, list[Any]]
    """vLLM's `names`, `dtype_names` and `shapes`. `NAME[3/8]` is the fourth matrix in a stack of eight."""


class Connection:
    """A rank's end of the TCP connection. It carries the bytes of the tensors and nothing else."""

    def __init__(self, seat: Seat) -> None:
        try:
            self._socket = socket.create_connection((seat.host, seat.port), _CONNECT_SECONDS)
            self._socket.sendall(seat.secret)
        except OSError as error:
            where = f"{seat.host}:{seat.port} ({describe(error)})"
            raise RollqError(f"it cannot reach the trainer at {where}; give send_weights another `host`") from None
        self._socket.settimeout(None)

    def receive(self, names: list[str], dtype_names: list[str], shapes: list[list[int]]) -> Iterator[tuple[str, Any]]:
        import torch

        for name, dtype, shape in zip(names, dtype_names, shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            rest = tensor.view(-1).view(torch.uint8).numpy().data
            while rest:
                if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("the trainer has closed the connection")
                rest = rest[count:]
            yield name, tensor

    def destroy(self) -> None:
        hang_up(self._socket)


def hang_up(connection: socket.socket) -> None:
    """Closing alone would not wake a thread that waits on it."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
