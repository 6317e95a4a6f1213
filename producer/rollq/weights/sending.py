"""`send_weights`, which drives vLLM's transfer engine on the workers with the calls that a gateway passes on.

A `start` call finds the workers that are ready, `join` makes a group of them, and each `update` call broadcasts one
bucket. If a member fails or lags, a `leave` call finds those that are left, and they get that bucket again in a new
group. So the tensors are walked only once, and the other ranks of a sharded model notice nothing. Imports torch.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from typing import Any

import msgspec
import torch

from rollq import convergence
from rollq.convergence import Reached
from rollq.weights import groups
from rollq.weights.calls import answers
from rollq.weights.export import Rounding, config_files, fleet_rounding
from rollq.weights.models import plain_name
from rollq.weights.publishing import Update, await_loading, publish
from rollq.weights.tensors import TensorSource
from rollq_schemas.control import CallName, Transfer, WeightVersion
from rollq_schemas.errors import ControlError, ControlTimeout, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.runtime.tasks import cancel_all, in_background
from rollq_schemas.text import describe
from rollq_schemas.weights.tensors import dtype_name
from rollq_schemas.weights.transfer import LEFT_OUT, Bucket, Gpu, GroupBroken, Plan, Seat

log = logging.getLogger("rollq")

# A worker may keep the others waiting for as long as the transfer has taken otherwise, and for this much longer.
GRACE_SECONDS = 10.0
# One that was too slow the last time gets only this, so that it does not cost every step as much.
_SHORT_GRACE_SECONDS = 1.0
# A group that takes this long to form, or for one bucket, is stuck. Its sound members then leave it much sooner.
_STUCK_SECONDS, _LEAVE_SECONDS = 120.0, 30.0
_ALIVE_SECONDS = 2.0
# Fused experts are a stack of matrices. The kernel of a convolution has three dimensions too, but narrower ones.
_NARROWEST_MATRIX = 16


def buckets(tensors: TensorSource, limit: int, rounding: Rounding) -> Iterator[list[tuple[str, Any]]]:
    """Rounded copies of the tensors, up to `limit` bytes at a time. Fused experts go one by one."""
    bucket: list[tuple[str, Any]] = []
    size = 0
    for name, whole in tensors.gathered():
        # Rounding vectors would save next to nothing.
        dtype = rounding.dtype if whole.ndim > 1 and rounding.applies_to(whole, name) else whole.dtype
        is_stack = whole.ndim == 3 and min(whole.shape[1:]) >= _NARROWEST_MATRIX
        parts = [(f"{name}[{i}/{len(whole)}]", one) for i, one in enumerate(whole)] if is_stack else [(name, whole)]
        for label, part in [] if name in tensors.aliases else parts:
            if bucket and size + part.numel() * dtype.itemsize > limit:
                yield bucket
                bucket, size = [], 0
            # An iterator may reuse the memory for its next tensor.
            bucket.append((label, part.to(dtype, copy=True, memory_format=torch.contiguous_format)))
            size += bucket[-1][1].nbytes
    if bucket:
        yield bucket


class _Sender:
    def __init__(
        self, queue: Queue, before: Snapshot, weights: WeightVersion, tensors: TensorSource, listener: socket.socket
    ) -> None:
        assert weights.transfer is not None
        self._queue, self._weights, self._tensors, self._listener = queue, weights, tensors, listener
        self._transfer, self._members = weights.transfer, weights.transfer.members
        behind = (worker for worker in before.status.workers if worker.lag)
        self._slow = {w.id for w in behind if w.state != "needs_weights" or LEFT_OUT in w.refused.values()}
        self._began, self._lag = time.monotonic(), defaultdict[str, float](float)
        self._groups: list[groups.NcclGroup | groups.TcpGroup] = []
        self._has_failed_by_itself = False
        self._next: asyncio.Future[Any] | None = None

    async def run(self, packed: Iterator[list[tuple[str, Any]]]) -> None:
        beating = asyncio.create_task(self._beat())
        try:
            async with asyncio.timeout(self._transfer.timeout):
                await self._send_all(packed)
            await (self._post("finish") if self._members else self._post("abort", "no worker was left in it"))
        except BaseException as error:
            with contextlib.suppress(RollqError):
                await self._post("abort", f"the trainer gave up: {describe(error)}")
            raise
        finally:
            await cancel_all([beating])
            self._close()
            # The tensors can be walked on from another thread only once this one has let go of them.
            await asyncio.gather(*filter(None, [self._next]), return_exceptions=True)

    async def _beat(self) -> None:
        """Workers stand still during a transfer, so they give up soon on a trainer that was killed or is frozen."""
        while True:
            await asyncio.sleep(_ALIVE_SECONDS)
            with contextlib.suppress(RollqError):
                await self._post("alive")

    async def _send_all(self, packed: Iterator[list[tuple[str, Any]]]) -> None:
        def gather_next() -> asyncio.Future[Any]:
            self._next = self._next or asyncio.ensure_future(in_background(next, packed, None))
            return self._next

        async def broadcast(bucket: list[tuple[str, Any]]) -> None:
            await asyncio.gather(*(in_background(group.broadcast, [t for _, t in bucket]) for group in self._groups))
            gather_next()  # The workers load meanwhile.

        listed = self._tensors.listed
        manifest = listed and [(plain_name(name), dtype_name(t.dtype), tuple(t.shape)) for name, t in listed.items()]
        plan = Plan(manifest or None, config_files(self._tensors.model, None), self._tensors.aliases)
        ready = await self._call("start", plan, self._transfer.timeout / 2)
        gpus = msgspec.convert(ready, dict[str, list[Gpu | None]])
        for index in itertools.count():
            if not self._members or not (bucket := await asyncio.shield(gather_next())):
                return
            self._next = None
            info = {"names": [name for name, _ in bucket], "shapes": [[*t.shape] for _, t in bucket]}
            header = Bucket(index, {"dtype_names": [dtype_name(t.dtype) for _, t in bucket], **info})
            while members := self._members:
                try:
                    if not self._groups:
                        await self._join({worker: gpus[worker] for worker in members})
                    await self._call("update", header, _STUCK_SECONDS, broadcast(bucket))
                    break
                except GroupBroken as error:
                    await self._recover(error, members)

    async def _join(self, gpus: dict[str, list[Gpu | None]]) -> None:
        device, address, seats = self._tensors.device, (self._transfer.host, self._transfer.port), {}
        fast = [] if self._has_failed_by_itself else groups.reached_by_nccl(groups.own_gpu(device), gpus)
        for workers in filter(None, [fast, [worker for worker in gpus if worker not in fast]]):
            *offsets, size = itertools.accumulate((len(gpus[worker]) for worker in workers), initial=1)
            group = groups.NcclGroup(device, size) if workers is fast else groups.TcpGroup(self._listener, size)
            self._groups.append(group)
            for worker, offset in zip(workers, offsets, strict=True):
                seats[worker] = Seat(group.backend, group.secret, offset, size, *address)

        async def open_all() -> None:
            await asyncio.gather(*(group.open() for group in self._groups))

        await self._call("join", seats, _STUCK_SECONDS, open_all())

    async def _recover(self, error: GroupBroken, members: list[str]) -> None:
        """If every member is still there, the way is at fault. The next try then goes without NCCL, and is the last."""
        self._close()
        await self._call("leave", None, _LEAVE_SECONDS)
        if self._members == members:
            if self._has_failed_by_itself:
                raise ControlError(f"the weights do not get through to the workers ({error}); check the network")
            self._has_failed_by_itself = True
            log.warning("the transfer has failed, and goes on over TCP: %s", error)

    async def _call(
        self, name: CallName, info: object, patience: float, own_part: Coroutine[Any, Any, None] | None = None
    ) -> dict[str, Any]:
        """Wait for the members' answers. A collective has an `own_part`, and is broken by the first that fails."""
        work = asyncio.create_task(own_part or asyncio.sleep(0))
        try:
            began = last = time.monotonic()
            id = await self._post(name, info)
            async for answered, gone in answers(self._queue, id, self._members, self._weights.weights_id):
                now, silent = time.monotonic(), set(self._members).difference(answered, gone)
                is_late = now - began > patience
                # Those left out last time are idle now. If half could start alone, two halves would take turns.
                are_enough = len(answered) >= len(silent) + (name == "start")
                for worker in silent:
                    grace = _SHORT_GRACE_SECONDS if worker in self._slow else GRACE_SECONDS
                    self._lag[worker] += now - last if are_enough or (answered and worker in self._slow) else 0
                    if 2 * self._lag[worker] > grace + now - self._began or (is_late and answered and not own_part):
                        gone[worker] = "it has kept the others waiting"
                for worker in gone.keys() & self._members:
                    log.warning("the transfer goes on without %s: %s", worker, gone[worker])
                last, self._members = now, [worker for worker in self._members if worker not in gone]
                errors = [*gone.values(), *answered.values(), work.done() and work.exception(), is_late and "no answer"]
                if own_part and any(errors):
                    raise GroupBroken(str(next(filter(None, errors))))
                if work.done() and answered.keys() >= set(self._members):
                    break
            return answered
        finally:
            await cancel_all([work])

    async def _post(self, name: CallName, info: object = None) -> str:
        return await self._queue.control.add_transfer_call(self._weights, name, info)

    def _close(self) -> None:
        while self._groups:
            self._groups.pop().close()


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

    def transfer(seen: Snapshot) -> Transfer:
        asleep = {} if update.wake else seen.control.sleeps
        able = [w.id for w in convergence.following(seen) if w.state != "stopping" and w.id not in asleep]
        if not able:
            raise ControlError("no worker is ready to receive weights; call wait_for_workers first")
        return Transfer(address, listener.getsockname()[1], able, timeout)

    update.transfer = transfer
    with socket.create_server((address, port), backlog=socket.SOMAXCONN) as listener:
        listener.setblocking(False)
        before, weights = await publish(queue, update, will_wait=True)
        sender = _Sender(queue, before, weights, tensors, listener)
        try:
            await sender.run(buckets(tensors, bucket_bytes, fleet_rounding(before)))
        except TimeoutError:
            if time.monotonic() - began < timeout:
                raise
            raise ControlTimeout(f"{update.name} was not sent within {timeout:g} s; raise `timeout`") from None
    return await await_loading(queue, update, before, weights, timeout - (time.monotonic() - began))
