"""The protocol that sends tensors from a trainer to one worker's engine ranks. Imports torch.

The trainer hosts a TCP store. Each worker has its own keys there and its own process group with the
trainer, so one that dies breaks no other. Nobody enters a collective before both sides have said in
the store that they are ready, because a collective is the one wait that cannot be called off.
"""

import contextlib
import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from datetime import timedelta
from functools import cache, partial
from typing import Any, Literal, TypeVar

import msgspec
import torch
import torch.distributed as dist

from rollq_schemas.control import Transfer
from rollq_schemas.runtime.tasks import on_a_thread
from rollq_schemas.weights.tensors import on_device

log = logging.getLogger("rollq")

# Both sides have said that they are ready before a collective, so one that takes this long has lost a peer.
COLLECTIVE_TIMEOUT = timedelta(seconds=60)
_CONNECT_TIMEOUT = timedelta(seconds=15)
_LOOK_SECONDS = 0.05
_ON_NCCL_ERROR, _CLEAN_UP_ONLY = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
_ENVIRONMENT_LOCK = threading.Lock()

T = TypeVar("T")
Backend = Literal["nccl", "gloo"]


class TransferError(Exception):
    pass


class TensorInfo(msgspec.Struct, array_like=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0


class Hello(msgspec.Struct):
    ranks: int
    gpu: str | None
    nccl: str | None = None
    """Its release of NCCL, which refuses a peer of another."""


class TransferPlan(msgspec.Struct):
    backend: Backend
    manifest: list[TensorInfo] | None
    """All that will come, where the trainer knows it in advance."""
    configs: dict[str, bytes] = {}
    """The config files of the trainer's model, by name."""


class BucketHeader(msgspec.Struct):
    """A header announces a bucket. One without tensors ends the transfer."""

    tensors: list[TensorInfo] = []
    size: int = 0
    error: str | None = None


def gpu_id(device: Any) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def nccl_release(device: Any) -> str | None:
    """torch reports the release that it was compiled against, and vLLM's image puts another in its place."""
    if device.type != "cuda":
        return None
    try:
        library = ctypes.CDLL("libnccl.so.2", mode=os.RTLD_NOLOAD)
    except OSError:
        # No such library is loaded, so this build of torch has NCCL linked in.
        return ".".join(map(str, torch.cuda.nccl.version()))
    library.ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    return f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"


def choose_backend(trainer: Hello, ranks: list[Hello]) -> Backend:
    if not all(side.gpu for side in ranks):
        return "gloo"
    if trainer.gpu is None:
        return _fall_back("the trainer's tensors are not on a GPU")
    if any(rank.gpu == trainer.gpu for rank in ranks):
        return _fall_back("NCCL cannot join the trainer and a worker on the same GPU")
    if other := next((rank.nccl for rank in ranks if rank.nccl not in (None, trainer.nccl)), None):
        return _fall_back(f"the trainer has NCCL {trainer.nccl} and a worker has {other}; give both the same release")
    return "nccl"


@cache
def _fall_back(reason: str) -> Backend:
    """The cache keeps the warning from coming again at every step."""
    log.warning("weights go over gloo, which is slower than NCCL, because %s", reason)
    return "gloo"


def _nccl_group(*arguments: Any) -> Any:
    # By default torch ends the whole process when a peer fails. It reads this as a group is made.
    with _ENVIRONMENT_LOCK:
        before = os.environ.get(_ON_NCCL_ERROR)
        os.environ[_ON_NCCL_ERROR] = _CLEAN_UP_ONLY
        try:
            return dist.ProcessGroupNCCL(*arguments)
        finally:
            del os.environ[_ON_NCCL_ERROR]
            os.environ.update({} if before is None else {_ON_NCCL_ERROR: before})


class Channel:
    """One side's view of one worker's keys and process group. The trainer is rank 0."""

    def __init__(self, transfer: Transfer, weights_id: str, worker: str) -> None:
        client = dist.TCPStore(transfer.host, transfer.port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
        client.set_timeout(COLLECTIVE_TIMEOUT)
        self.store = dist.PrefixStore(f"{weights_id}/{worker}", client)
        self._group: Any = None

    def put(self, key: str, record: object) -> None:
        self.store.set(key, msgspec.json.encode(record))

    def take(self, key: str, kind: Any, deadline: float, gave_up: Callable[[], bool] = bool) -> Any:
        """Wait for `key`. Raises once any party has put its reason under `failed`."""
        pause = 0.0005
        while not self.store.check([key]):
            if self.store.check(["failed"]):
                raise TransferError(msgspec.json.decode(self.store.get("failed"), type=str))
            if gave_up() or time.monotonic() > deadline:
                raise TransferError("the other side of the transfer went silent")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return msgspec.json.decode(self.store.get(key), type=kind)

    def broadcast(self, bucket: Any, backend: Backend, rank: int, size: int) -> None:
        if self._group is None:
            store = dist.PrefixStore("group", self.store)
            make = _nccl_group if backend == "nccl" else dist.ProcessGroupGloo
            self._group = make(store, rank, size, COLLECTIVE_TIMEOUT)
        try:
            self._group.broadcast([bucket]).wait(COLLECTIVE_TIMEOUT)
        except Exception:
            self.abort()
            raise

    def abort(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.abort()

    def close(self) -> None:
        if self._group is not None:
            self._group.shutdown()
            self._group = None


class Receiver:
    """One engine rank's side. It talks to the trainer on a thread, since a call to a frozen one never returns."""

    def __init__(
        self,
        transfer: Transfer,
        weights_id: str,
        worker: str,
        rank: int,
        ranks: int,
        device: Any,
        is_called_off: Callable[[], bool],
    ) -> None:
        self.bytes = 0
        self._connect = partial(Channel, transfer, weights_id, worker)
        self._channel: Channel | None = None
        self._deadline = time.monotonic() + transfer.timeout
        self._rank, self._ranks, self._device, self._is_called_off = rank, ranks, device, is_called_off
        self._backend: Backend = "gloo"
        self._has_left = False

    def greet(self) -> TransferPlan:
        channel = self._channel = self._waited_for(self._connect)
        hello = Hello(self._ranks, gpu_id(self._device), nccl_release(self._device))
        self._waited_for(partial(channel.put, f"hello/{self._rank}", hello))
        plan: TransferPlan = self._waited_for(partial(self._take, channel, "plan", TransferPlan))
        self._backend = plan.backend
        return plan

    def tensors(self) -> Iterator[tuple[str, Any]]:
        channel, index = self._channel, 0
        assert channel is not None
        while (header := self._waited_for(partial(self._take, channel, f"header/{index}", BucketHeader))).tensors:
            # vLLM keeps a layer's tensors until the layer is complete, so buckets cannot be reused.
            device = self._device if self._backend == "nccl" else "cpu"
            bucket = torch.empty(header.size, dtype=torch.uint8, device=device)
            self._waited_for(partial(self._fill, channel, index, bucket))
            self.bytes += header.size
            for info in header.tensors:
                dtype = getattr(torch, info.dtype)
                size = torch.Size(info.shape).numel() * dtype.itemsize
                yield info.name, bucket[info.offset : info.offset + size].view(dtype).view(info.shape)
            index += 1
        if header.error:
            self._waited_for(partial(channel.put, "told", True))
            raise TransferError(f"the trainer gave up: {header.error}")

    def close(self, error: str | None) -> None:
        if (channel := self._channel) is None:
            return
        if self._has_left:
            on_a_thread(channel.abort)
            return
        # A trainer that is gone needs no reason.
        with contextlib.suppress(dist.DistError, TransferError):
            if error is not None:
                self._waited_for(partial(channel.put, "failed", error))
        channel.close()

    def _take(self, channel: Channel, key: str, kind: Any) -> Any:
        return channel.take(key, kind, self._deadline, lambda: self._has_left)

    def _fill(self, channel: Channel, index: int, bucket: Any) -> None:
        if channel.store.add(f"arrived/{index}", 1) == self._ranks:
            channel.put(f"ready/{index}", True)
        self._take(channel, f"ready/{index}", bool)
        with on_device(bucket.device):
            channel.broadcast(bucket, self._backend, self._rank + 1, self._ranks + 1)

    def _waited_for(self, call: Callable[[], T]) -> T:
        outcome = on_a_thread(call)
        while not wait([outcome], _LOOK_SECONDS).done:
            if (is_replaced := self._is_called_off()) or time.monotonic() > self._deadline:
                self._has_left = True
                raise TransferError("a newer update took its place" if is_replaced else "the trainer went silent")
        return outcome.result()
