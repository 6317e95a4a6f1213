"""The trainer's side of a direct transfer. Imports torch."""

import asyncio
import contextlib
import logging
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch.distributed as dist

from rollq import convergence
from rollq.convergence import Reached
from rollq.weights.buckets import TensorSource, is_first_rank
from rollq.weights.checkpoint_form import config_files
from rollq.weights.precision import Rounding, fleet_rounding
from rollq.weights.publishing import Update, await_loading, publish
from rollq_schemas.control import Publication, Transfer
from rollq_schemas.errors import ControlError, RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.text import describe
from rollq_schemas.weights.transfer import (
    COLLECTIVE_TIMEOUT,
    Backend,
    Channel,
    Header,
    Hello,
    Plan,
    choose_backend,
    gpu_id,
    nccl_release,
)

log = logging.getLogger("rollq")


class _Member:
    """One worker's share of the transfer, on a thread of its own so that it holds up no other."""

    def __init__(self, worker: str, publication: Publication, tensors: TensorSource, join_by: float) -> None:
        self.worker = worker
        self.gone = False
        self._publication = publication
        self._tensors = tensors
        self._join_by = join_by
        self._thread = ThreadPoolExecutor(1, "rollq-send")
        self._channel: Channel | None = None
        self._backend: Backend = "gloo"
        self._ranks = 0

    def send(self, index: int, header: Header, bucket: Any) -> Future[None]:
        return self._thread.submit(self._send, index, header, bucket)

    def close(self) -> None:
        if self._channel is not None:
            self._thread.submit(self._channel.close)
        self._thread.shutdown(wait=False)

    def _send(self, index: int, header: Header, bucket: Any) -> None:
        assert self._publication.transfer is not None
        channel = self._channel or Channel(self._publication.transfer, self._publication.weights_id, self.worker)
        self._channel = channel
        try:
            if header.error and not self._ranks:
                channel.put("failed", f"the trainer gave up: {header.error}")
                return
            if not self._ranks:
                self._greet(channel)
            channel.put(f"header/{index}", header)
            if not header.tensors:
                # On one node NCCL closes a group on both sides together, and the worker does so now.
                channel.close()
            if header.error:
                # The store closes next, and the worker should learn why first.
                channel.take("told", bool, time.monotonic() + 5, lambda: self.gone)
            if header.tensors:
                deadline = time.monotonic() + 2 * COLLECTIVE_TIMEOUT.total_seconds()
                channel.take(f"ready/{index}", bool, deadline, lambda: self.gone)
                with self._tensors.on_device():
                    bucket = bucket if self._backend == "nccl" else bucket.cpu()
                    channel.broadcast(bucket, self._backend, 0, self._ranks + 1)
        except Exception as error:
            self.gone = True
            log.warning("the transfer goes on without %s: %s", self.worker, describe(error))
            if not channel.store.check(["failed"]):
                channel.put("failed", f"the trainer went on without this worker: {describe(error)}")

    def _greet(self, channel: Channel) -> None:
        first: Hello = channel.take("hello/0", Hello, self._join_by, lambda: self.gone)
        ranks = [channel.take(f"hello/{r}", Hello, self._join_by, lambda: self.gone) for r in range(first.ranks)]
        device = self._tensors.device
        self._backend = choose_backend(Hello(1, gpu_id(device), nccl_release(device)), ranks)
        self._ranks = first.ranks
        channel.put("plan", Plan(self._backend, self._tensors.manifest, config_files(self._tensors.model, None)))


def _send_to_all(members: list[_Member], index: int, header: Header, bucket: Any) -> None:
    sending = {member.send(index, header, bucket): member for member in members if not member.gone}
    while sending := {future: m for future, m in sending.items() if not (future.done() or m.gone)}:
        wait(sending, timeout=0.1)


def _send_buckets(members: list[_Member], tensors: TensorSource, bucket_bytes: int, rounding: Rounding) -> None:
    index, end = 0, Header()
    try:
        for header, bucket in tensors.buckets(bucket_bytes, rounding):
            _send_to_all(members, index, header, bucket)
            index += 1
    except Exception as error:
        end = Header(error=describe(error))
        raise
    finally:
        _send_to_all(members, index, end, None)


async def _track(queue: Queue, members: list[_Member], weights_id: str) -> None:
    async for seen in convergence.snapshots(queue):
        able = {w.id for w in seen.status.workers if weights_id not in w.refused and w.state != "stopping"}
        is_wanted = seen.status.weights_id == weights_id
        for member in members:
            member.gone = member.gone or member.worker not in able or not is_wanted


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


async def _lead(
    queue: Queue,
    update: Update,
    tensors: TensorSource,
    address: tuple[str | None, int],
    bucket_bytes: int,
    timeout: float,
) -> Reached:
    began = time.monotonic()
    host = address[0] or routable_host()
    # The socket is bound by hand, because torch would listen on every interface.
    listener = socket.create_server((host, address[1]))
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    def transfer(seen: Snapshot) -> Transfer:
        asleep = {} if update.wake else seen.control.sleeps
        able = [w.id for w in convergence.engaged(seen) if w.state != "stopping" and w.id not in asleep]
        if not able:
            raise ControlError("no worker is ready to receive weights; call wait_for_workers first")
        return Transfer(host, port, able, timeout)

    update.transfer = transfer
    try:
        before, publication = await publish(queue, update, will_wait=True)
    except BaseException:
        # The traceback keeps this frame, which would keep the port.
        del store
        raise
    assert publication.transfer is not None
    # Half the time is for members to drain. One that needs more is left out, so that the rest get theirs.
    members = [_Member(id, publication, tensors, began + timeout / 2) for id in publication.transfer.members]
    tracker = asyncio.create_task(_track(queue, members, publication.weights_id))
    try:
        await asyncio.to_thread(_send_buckets, members, tensors, bucket_bytes, fleet_rounding(before))
        return await await_loading(queue, update, before, publication, timeout - (time.monotonic() - began))
    finally:
        tracker.cancel()
        for member in members:
            member.gone = True
            member.close()
        with contextlib.suppress(asyncio.CancelledError, RollqError):
            await tracker
        del store


async def send(
    queue: Queue, update: Update, source: Any, address: tuple[str | None, int], bucket_bytes: int, timeout: float
) -> Reached:
    tensors = TensorSource(source)
    if not is_first_rank():
        outcome = await asyncio.to_thread(tensors.agree, None)
        if isinstance(outcome, Reached):
            return outcome
        raise ControlError(outcome or "these tensors are not sharded, so call send_weights on rank 0 alone")
    try:
        reached = await _lead(queue, update, tensors, address, bucket_bytes, timeout)
    except Exception as error:
        if dist.is_initialized():
            await asyncio.to_thread(tensors.agree, describe(error))
        raise
    await asyncio.to_thread(tensors.agree, reached)
    return reached
