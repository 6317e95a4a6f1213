"""The trainer's side of `send_weights`. rollq_schemas/weights/transfer.py has the protocol. Imports torch."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from rollq import convergence
from rollq.convergence import Reached
from rollq.weights.export import Rounding, config_files, fleet_rounding
from rollq.weights.models import plain_name
from rollq.weights.publishing import Update, await_loading, publish
from rollq.weights.tensors import TensorSource
from rollq_schemas.control import Transfer, WeightVersion
from rollq_schemas.errors import ControlError, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.text import describe
from rollq_schemas.weights import transfer as protocol
from rollq_schemas.weights.tensors import dtype_name, on_device
from rollq_schemas.weights.transfer import Backend, BucketHeader, Channel, Hello, TensorInfo, TransferPlan

log = logging.getLogger("rollq")

# Each tensor starts at a multiple of this many bytes in its bucket, so that it can be viewed as any dtype.
_ALIGNMENT = 64


def buckets(tensors: TensorSource, limit: int, rounding: Rounding) -> Iterator[tuple[BucketHeader, Any]]:
    """The tensors, rounded and packed into buffers of about `limit` bytes."""
    infos: list[TensorInfo] = []
    parts: list[tuple[int, Any]] = []
    size = 0

    def packed() -> tuple[BucketHeader, Any]:
        bucket = torch.empty(size, dtype=torch.uint8, device=tensors.device)
        for offset, data in parts:
            bucket[offset : offset + len(data)] = data
        return BucketHeader(infos, size), bucket

    for name, tensor in tensors.gathered():
        if name in tensors.aliases:
            # It follows its first name at once, and points at the same bytes.
            infos.append(replace(infos[-1], name=name))
            continue
        # Rounding vectors would save next to nothing.
        if tensor.ndim > 1 and rounding.applies_to(tensor, name):
            tensor = tensor.to(rounding.dtype)
        if infos and size + tensor.nbytes > limit:
            yield packed()
            infos, parts, size = [], [], 0
        infos.append(TensorInfo(name, dtype_name(tensor.dtype), tuple(tensor.shape), size))
        # The tensor is copied, because an iterator may reuse its memory for the next tensor.
        parts.append((size, tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)))
        size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    if infos:
        yield packed()


class _Member:
    """One worker's share of the transfer, on a thread of its own so that it holds up no other."""

    def __init__(self, worker: str, weights: WeightVersion, tensors: TensorSource, join_by: float) -> None:
        self.worker, self._weights, self._tensors, self._join_by = worker, weights, tensors, join_by
        self.gone = False
        self._thread = ThreadPoolExecutor(1, "rollq-send")
        self._channel: Channel | None = None
        self._backend: Backend = "gloo"
        self._ranks = 0

    def send(self, index: int, header: BucketHeader, bucket: Any) -> Future[None]:
        return self._thread.submit(self._send, index, header, bucket)

    def close(self) -> None:
        self.gone = True
        if self._channel is not None:
            self._thread.submit(self._channel.close)
        self._thread.shutdown(wait=False)

    def _send(self, index: int, header: BucketHeader, bucket: Any) -> None:
        assert self._weights.transfer is not None
        channel = self._channel = self._channel or Channel(
            self._weights.transfer, self._weights.weights_id, self.worker
        )
        try:
            if header.error and not self._ranks:
                channel.put("failed", f"the trainer gave up: {header.error}")
                return
            if not self._ranks:
                self._greet(channel)
            channel.put(f"header/{index}", header)
            if header.tensors:
                deadline = time.monotonic() + 2 * protocol.COLLECTIVE_TIMEOUT.total_seconds()
                channel.take(f"ready/{index}", bool, deadline, lambda: self.gone)
                with on_device(self._tensors.device):
                    bucket = bucket if self._backend == "nccl" else bucket.cpu()
                    channel.broadcast(bucket, self._backend, 0, self._ranks + 1)
            else:
                # On one node NCCL closes a group on both sides together, and the worker does so now.
                channel.close()
            if header.error:
                # The store closes next, and the worker should learn why first.
                channel.take("told", bool, time.monotonic() + 5, lambda: self.gone)
        except Exception as error:
            self.gone = True
            log.warning("the transfer goes on without %s: %s", self.worker, describe(error))
            if not channel.store.check(["failed"]):
                channel.put("failed", f"the trainer went on without this worker: {describe(error)}")

    def _greet(self, channel: Channel) -> None:
        first: Hello = channel.take("hello/0", Hello, self._join_by, lambda: self.gone)
        ranks = [channel.take(f"hello/{r}", Hello, self._join_by, lambda: self.gone) for r in range(first.ranks)]
        device, listed, manifest = self._tensors.device, self._tensors.listed, None
        own = Hello(1, protocol.gpu_id(device), protocol.nccl_release(device))
        self._backend, self._ranks = protocol.choose_backend(own, ranks), first.ranks
        if listed is not None:
            manifest = [TensorInfo(plain_name(name), dtype_name(t.dtype), tuple(t.shape)) for name, t in listed.items()]
        channel.put("plan", TransferPlan(self._backend, manifest, config_files(self._tensors.model, None)))


def _send_all(members: list[_Member], packed: Iterator[tuple[BucketHeader, Any]]) -> None:
    """Send each bucket, and then the empty header that ends the transfer."""

    def send_one(header: BucketHeader, bucket: Any) -> None:
        sending = {member.send(index, header, bucket): member for member in members if not member.gone}
        while sending := {future: m for future, m in sending.items() if not (future.done() or m.gone)}:
            wait(sending, timeout=0.1)

    index, end = 0, BucketHeader()
    try:
        for header, bucket in packed:
            send_one(header, bucket)
            index += 1
    except Exception as error:
        end = BucketHeader(error=describe(error))
        raise
    finally:
        send_one(end, None)


async def _track(queue: Queue, members: list[_Member], weights_id: str) -> None:
    """Give up on the members that die or refuse, and on all once newer weights are wanted."""
    async for seen in convergence.snapshots(queue):
        able = {w.id for w in seen.status.workers if weights_id not in w.refused and w.state != "stopping"}
        for member in members:
            member.gone = member.gone or member.worker not in able or seen.status.weights_id != weights_id


def routable_host() -> str:
    """Debian maps a machine's name to 127.0.1.1, where no other machine can reach it."""
    with contextlib.suppress(OSError):
        if not (named := socket.gethostbyname(socket.gethostname())).startswith("127."):
            return named
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        # This only looks up the default route: nothing is sent, and the address is reserved for examples.
        route.connect(("192.0.2.1", 9))
        return str(route.getsockname()[0])
    return "127.0.0.1"


async def send(
    queue: Queue, update: Update, tensors: TensorSource, host: str | None, port: int, bucket_bytes: int, timeout: float
) -> Reached:
    """Rank 0's part."""
    began, address = time.monotonic(), host or routable_host()
    # The socket is bound by hand, because torch would listen on every interface.
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    def transfer(seen: Snapshot) -> Transfer:
        asleep = {} if update.wake else seen.control.sleeps
        able = [w.id for w in convergence.engaged(seen) if w.state != "stopping" and w.id not in asleep]
        if not able:
            raise ControlError("no worker is ready to receive weights; call wait_for_workers first")
        return Transfer(address, port, able, timeout)

    update.transfer = transfer
    try:
        before, weights = await publish(queue, update, will_wait=True)
        assert weights.transfer is not None
        # Half the time is for members to drain. One that needs more is left out, so that the rest get theirs.
        members = [_Member(id, weights, tensors, began + timeout / 2) for id in weights.transfer.members]
        tracker = asyncio.create_task(_track(queue, members, weights.weights_id))
        try:
            await asyncio.to_thread(_send_all, members, buckets(tensors, bucket_bytes, fleet_rounding(before)))
            return await await_loading(queue, update, before, weights, timeout - (time.monotonic() - began))
        finally:
            tracker.cancel()
            for member in members:
                member.close()
            with contextlib.suppress(asyncio.CancelledError, RollqError):
                await tracker
    finally:
        # A traceback keeps this frame, which would keep the port.
        del store
