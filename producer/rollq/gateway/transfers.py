"""vLLM's own weight transfer, for a fleet. The workers join the trainer's group, and each round is a publication."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

from rollq import convergence
from rollq.gateway.errors import VllmError
from rollq.gateway.queues import Served, with_an_engine
from rollq.weights.publishing import Update, await_loading, publish
from rollq_schemas.control import Command, Publication, Transfer, TransferCall
from rollq_schemas.errors import ControlError, RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import describe, listing

_JOIN_AGAIN = "call /get_world_size and /init_weight_transfer_engine again"


def ranks_of(worker: WorkerStatus) -> int:
    return worker.parallel.get("tensor", 1) * worker.parallel.get("pipeline", 1) * worker.parallel.get("data", 1)


def next_update(seen: Snapshot, source: str | None) -> Update:
    """As in vLLM, running requests go on under the new weights, and over their cache if the pause has said so."""
    keep_cache = seen.control.gateway.keep_cache and seen.control.pauses.get(None) == "freeze"
    return Update(version=(seen.status.version or 0) + 1, source=source, mode="interrupt", keep_cache=keep_cache)


def _under_way(seen: Snapshot) -> Publication | None:
    weights = seen.control.weights
    if weights is None or weights.transfer is None or not weights.transfer.is_native:
        return None
    is_pending = any(one.weights_id == weights.weights_id and one.fate == "pending" for one in seen.status.publications)
    return weights if is_pending else None


def _members(workers: list[WorkerStatus], init_info: dict[str, Any]) -> list[WorkerStatus]:
    """A worker may have come since the trainer asked for the world size. It is then left out."""
    offset, size = init_info.get("rank_offset"), init_info.get("world_size")
    if type(offset) is not int or type(size) is not int:
        if len(workers) > 1:
            why = "without rank_offset and world_size there is no group, so only a queue of one worker can take this"
            raise VllmError(400, f"{why}; use the nccl backend")
        return workers
    members, wanted = [], size - offset
    for worker in sorted(workers, key=lambda worker: worker.weights_id is None):
        if ranks_of(worker) <= wanted:
            members.append(worker)
            wanted -= ranks_of(worker)
    if wanted or not members:
        have = f"the workers have {sum(map(ranks_of, workers))} ranks"
        raise VllmError(400, f"the group has room for {size - offset} ranks, and {have}; {_JOIN_AGAIN}")
    return members


class Transfers:
    def __init__(self, served: Served, timeout: float) -> None:
        self._served, self._control, self._timeout = served, served.queue.control, timeout

    async def join(self, init_info: dict[str, Any]) -> None:
        seen = await self._give_up_earlier()
        if not (workers := with_an_engine(seen)):
            raise self._served.no_worker()
        arguments, first_rank = {}, 0
        for worker in _members(workers, init_info):
            own = {"rank_offset": init_info["rank_offset"] + first_rank} if first_rank else {}
            arguments[worker.id] = [init_info | own, first_rank]
            first_rank += ranks_of(worker)
        await self._served.remember(lambda _: {"group": []})
        command = Command(new_id(), "join_trainer", kwargs=arguments)
        await self._control.send_command(list(arguments), command)
        try:
            await self._await_all("joining the trainer's group", list(arguments), command.id, lambda _: {})
        finally:
            await self._control.drop_command(list(arguments), command)
        await self._served.remember(lambda _: {"group": list(arguments)})

    async def leave(self) -> None:
        await self._give_up_earlier()
        await self._served.remember(lambda _: {"group": []})

    async def start(self) -> None:
        seen = await self._give_up_earlier()
        if not (group := seen.control.gateway.group):
            raise VllmError(400, "the workers are in no group; call /init_weight_transfer_engine first")
        if gone := set(group).difference(worker.id for worker in with_an_engine(seen)):
            raise VllmError(500, f"{listing(sorted(gone))} has left the trainer's group; {_JOIN_AGAIN}")
        update = next_update(seen, None)
        update.transfer = lambda _: Transfer("", 0, group, self._timeout, is_native=True)
        _, publication = await publish(self._served.queue, update, will_wait=True)
        await self._or_give_up(publication, self._pass_on(publication, "start", None))

    async def send(self, update_info: Any) -> None:
        _, publication = await self._started()
        try:
            await self._or_give_up(publication, self._pass_on(publication, "update", update_info))
        except RollqError:
            # The group may be in the middle of a broadcast, which the next round would take for its first.
            await self._served.remember(lambda _: {"group": []})
            raise

    async def finish(self, label: str | None) -> None:
        seen, publication = await self._started()
        if label is not None:
            await self._served.label(publication.weights_id, label)
        await self._control.add_transfer_call(publication, TransferCall(new_id(), "finish"))
        update = Update(version=publication.version, source=None)
        await await_loading(self._served.queue, update, seen, publication, self._timeout)

    async def _started(self) -> tuple[Snapshot, Publication]:
        if (publication := _under_way(seen := await self._served.look(0))) is None:
            refusal = f" The last one has failed: {seen.status.refusal}" if seen.status.refusal else ""
            raise VllmError(500, f"no update is under way; call /start_weight_update first.{refusal}")
        return seen, publication

    async def _give_up_earlier(self) -> Snapshot:
        """A trainer that has died in mid-transfer must not hold the fleet against its successor."""
        deadline = time.monotonic() + self._timeout
        if (publication := _under_way(seen := await self._served.look(0))) is not None:
            await self._abort(publication, "the trainer has begun again")
            async for seen in convergence.snapshots(self._served.queue):
                if time.monotonic() > deadline or not any(w.state == "receiving" for w in seen.status.workers):
                    break
        return seen

    async def _or_give_up(self, publication: Publication, work: Awaitable[None]) -> None:
        """One member that is missing stops the collective for all, so the others are let go."""
        try:
            await work
        except RollqError as error:
            await self._abort(publication, describe(error))
            raise

    async def _abort(self, publication: Publication, reason: str) -> None:
        await self._control.add_transfer_call(publication, TransferCall(new_id(), "abort", reason))

    async def _pass_on(self, publication: Publication, name: Literal["start", "update"], info: Any) -> None:
        assert publication.transfer is not None
        await self._control.add_transfer_call(publication, call := TransferCall(new_id(), name, info))
        what = f"the transfer of version {publication.version}"
        await self._await_all(what, publication.transfer.members, call.id, partial(_refusals, publication))

    async def _await_all(
        self, what: str, members: list[str], id: str, refusals: Callable[[Snapshot], dict[str, str]]
    ) -> None:
        """The others may hang in a collective once one has failed, so this raises at the first failure."""
        deadline = time.monotonic() + self._timeout
        async for seen in convergence.snapshots(self._served.queue):
            replies, live = await self._control.read_replies(id), {worker.id for worker in with_an_engine(seen)}
            reasons = refusals(seen) | {worker: reply.error for worker, reply in replies.items() if reply.error}
            if reasons := reasons | dict.fromkeys(set(members) - live, f"it has died; {_JOIN_AGAIN}"):
                raise convergence.refusal(f"{what} has failed", reasons)
            if not (silent := set(members).difference(replies)):
                return
            if time.monotonic() > deadline:
                raise ControlError(f"{listing(sorted(silent))} did not go on with {what} within {self._timeout:g} s")


def _refusals(publication: Publication, seen: Snapshot) -> dict[str, str]:
    """Workers outside the group refuse it too, which is no failure."""
    assert publication.transfer is not None
    id, members = publication.weights_id, publication.transfer.members
    reasons = next((one.reasons for one in seen.status.publications if one.weights_id == id), {})
    reasons = reasons | {worker.id: worker.refused[id] for worker in seen.status.workers if id in worker.refused}
    if (own := {member: reasons[member] for member in members if member in reasons}) or seen.status.weights_id == id:
        return own
    return dict.fromkeys(members, "it was refused, or a newer update took its place")
