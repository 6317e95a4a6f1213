"""The trainer's end of the groups that `send_weights` broadcasts to. Imports torch, but needs no vLLM."""

import asyncio
import contextlib
import ctypes
import hmac
import logging
import os
import socket
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

import torch

from rollq_schemas.runtime.tasks import Supervisor, in_background, on_a_thread
from rollq_schemas.weights.tensors import on_device
from rollq_schemas.weights.transfer import Gpu, GroupBroken, hang_up

log = logging.getLogger("rollq")

# These are the numbers that NCCL's header gives its data types and reductions.
_UINT8, _FLOAT32, _SUM = 1, 7, 0


class TcpGroup:
    backend: Literal["tcp"] = "tcp"

    def __init__(self, listener: socket.socket, size: int) -> None:
        self.secret, self._listener, self._size = os.urandom(32), listener, size
        self._ranks: list[socket.socket] = []

    async def open(self) -> None:
        """Callers are heard side by side, so one that says nothing keeps no rank out."""
        loop, callers, admitted = asyncio.get_running_loop(), Supervisor(bool), asyncio.Semaphore(0)

        async def hear(caller: socket.socket) -> None:
            with caller, contextlib.suppress(OSError):
                said = b""
                while (left := len(self.secret) - len(said)) and (more := await loop.sock_recv(caller, left)):
                    said += more
                if hmac.compare_digest(said, self.secret):
                    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    caller.setblocking(True)
                    self._ranks.append(caller.dup())
                    admitted.release()

        async def accept() -> None:
            while True:
                callers.spawn(hear((await loop.sock_accept(self._listener))[0]))

        callers.spawn(accept())
        try:
            for _ in range(self._size - 1):
                await admitted.acquire()
        finally:
            await callers.cancel()

    def broadcast(self, tensors: list[Any]) -> None:
        """Each rank has a thread, so none waits for another within a bucket."""
        parts = [tensor.cpu().view(-1).view(torch.uint8).numpy().data for tensor in tensors]
        for sending in [on_a_thread(list[None], map(rank.sendall, parts)) for rank in self._ranks]:
            sending.result()

    def close(self) -> None:
        for rank in self._ranks:
            hang_up(rank)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclGroup:
    """Rank 0 for vLLM's NCCL engine, which takes a unique id from a trainer that calls the library itself."""

    backend: Literal["nccl"] = "nccl"

    def __init__(self, device: Any, size: int) -> None:
        self._device, self._size, self._id = device, size, _UniqueId()
        self._communicator, self._is_closed = ctypes.c_void_p(), False
        _nccl("ncclGetUniqueId", ctypes.byref(self._id))
        self.secret = bytes(self._id)

    async def open(self) -> None:
        await in_background(self._join)

    def _join(self) -> None:
        with on_device(self._device):
            _nccl("ncclCommInitRank", ctypes.byref(communicator := ctypes.c_void_p()), self._size, self._id, 0)
        self._communicator = communicator
        # vLLM warms a new communicator up with this, and every rank must take part.
        self._run("ncclAllReduce", torch.zeros(1, dtype=torch.float32, device=self._device), _FLOAT32, _SUM)

    def broadcast(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            self._run("ncclBroadcast", tensor.to(self._device).view(-1).view(torch.uint8), _UINT8, 0)

    def _run(self, collective: str, tensor: Any, *arguments: int) -> None:
        if self._is_closed:
            self.close()  # The communicator may have been made since.
            raise GroupBroken("the group was closed")
        with on_device(self._device):
            stream, data = torch.cuda.current_stream(), ctypes.c_void_p(tensor.data_ptr())
            where = self._communicator, ctypes.c_void_p(stream.cuda_stream)
            _nccl(collective, data, data, ctypes.c_size_t(tensor.numel()), *arguments, *where)
            stream.synchronize()

    def close(self) -> None:
        """An abort needs no peer, and ends a collective that waits for a dead one."""
        self._is_closed, communicator, self._communicator = True, self._communicator, ctypes.c_void_p()
        if communicator:
            on_a_thread(_nccl, "ncclCommAbort", communicator)


def _nccl(function: str, *arguments: Any) -> None:
    # A library of this name that torch has loaded is the one that comes back.
    library = ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")
    if code := getattr(library, function)(*arguments):
        raise GroupBroken(f"{function} has failed with NCCL's code {code}; NCCL_DEBUG=WARN shows why")


def own_gpu(device: Any) -> Gpu | None:
    if device.type != "cuda":
        return None
    release = ctypes.c_int()
    with contextlib.suppress(OSError):
        _nccl("ncclGetVersion", ctypes.byref(release))
    return Gpu(str(torch.cuda.get_device_properties(device).uuid), release.value or None)


def reached_by_nccl(own: Gpu | None, workers: Mapping[str, list[Gpu | None]]) -> list[str]:
    chosen, taken = [], {own and own.id}
    for worker, ranks in workers.items():
        if len(gpus := [gpu for gpu in ranks if gpu]) < len(ranks):
            continue
        if own is None:
            _note_slow_way("the trainer's tensors are not on a GPU")
        elif others := [gpu.nccl for gpu in gpus if gpu.nccl is None or gpu.nccl != own.nccl]:
            _note_slow_way(f"the trainer has NCCL {own.nccl} and a worker has {others[0]}; give both the same release")
        elif not taken.isdisjoint(ids := [gpu.id for gpu in gpus]):
            _note_slow_way("a worker shares a GPU with the trainer or with another worker")
        else:
            chosen.append(worker)
            taken.update(ids)
    return chosen


@cache
def _note_slow_way(reason: str) -> None:
    """The cache keeps the warning from coming again at every step."""
    log.warning("weights go over TCP, which is slower than NCCL, because %s", reason)
