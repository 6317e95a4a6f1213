"""vLLM's own weight transfer, for a fleet.

The workers join the trainer's process group. Each round, from `start` to `finish`, publishes one version, and each
of the trainer's calls is appended to a list in Redis that the group's members read. Ordinary worker commands would
not do, because a command waits for the control step that is under way, which here is the transfer itself.
"""

import time
from typing import Literal

from starlette.requests import Request

from rollq import convergence
from rollq.gateway.control import Label, Name, load_folder, next_update
from rollq.gateway.errors import VllmError
from rollq.gateway.information import ranks_of
from rollq.gateway.queues import Gateway, with_an_engine
from rollq.gateway.requests import Json, with_fields
from rollq.weights.calls import answers
from rollq.weights.publishing import Update, await_loading, publish
from rollq_schemas.control import Command, Transfer, WeightVersion
from rollq_schemas.errors import ControlError, RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import describe, listing

_JOIN_AGAIN = "call /get_world_size and /init_weight_transfer_engine again"


@with_fields()
async def join(gateway: Gateway, request: Request, *, init_info: Json) -> Json:
    served, control = gateway.first, gateway.first.queue.control
    await _abort_earlier_round(gateway)
    arguments, first_rank = {}, 0
    for worker in _members(await served.workers(), init_info):
        own = {"rank_offset": init_info["rank_offset"] + first_rank} if first_rank else {}
        arguments[worker.id] = [init_info | own, first_rank]
        first_rank += ranks_of(worker)
    await served.remember(lambda _: {"group": []})
    command = Command(new_id(), "join_trainer", kwargs=arguments)
    await control.send_command(list(arguments), command)
    try:
        await _await_all(gateway, "joining the trainer's group", list(arguments), command.id)
    finally:
        await control.drop_command(list(arguments), command)
    await served.remember(lambda _: {"group": list(arguments)})
    return {"message": "Weight transfer initialized"}


async def leave(gateway: Gateway, request: Request) -> Json:
    await _abort_earlier_round(gateway)
    await gateway.first.remember(lambda _: {"group": []})
    return {"message": "Weight transfer shut down"}


@with_fields()
async def start(gateway: Gateway, request: Request, *, is_checkpoint_format: bool = True) -> Json:
    if not is_checkpoint_format:
        raise VllmError(400, "tensors in a kernel's own format cannot be checked; send them as a checkpoint has them")
    seen = await _abort_earlier_round(gateway)
    if not (group := seen.control.gateway.group):
        raise VllmError(400, "the workers are in no group; call /init_weight_transfer_engine first")
    if gone := set(group).difference(worker.id for worker in with_an_engine(seen)):
        raise VllmError(500, f"{listing(sorted(gone))} has left the trainer's group; {_JOIN_AGAIN}")
    update = next_update(seen, None)
    update.transfer = lambda _: Transfer("", 0, group, gateway.timeout, is_native=True)
    _, weights = await publish(gateway.first.queue, update, will_wait=True)
    await _pass_on(gateway, weights, "start", None)
    return {"message": "Weight update started"}


@with_fields()
async def update(
    gateway: Gateway, request: Request, *, update_info: Json | list[Json] | None = None, weight_dir: Name | None = None
) -> Json:
    """prime-rl calls this path too, with a `weight_dir` and outside any round."""
    if (update_info is None) == (weight_dir is None):
        raise VllmError(400, "Missing 'update_info' in request body; give that, or else a 'weight_dir'")
    if weight_dir is not None:
        await load_folder(gateway, weight_dir)
    else:
        weights = _started(await gateway.first.look(0))
        try:
            await _pass_on(gateway, weights, "update", update_info)
        except RollqError:
            # The group may be in the middle of a broadcast, which the next round would take for its first.
            await gateway.first.remember(lambda _: {"group": []})
            raise
    return {"message": "Weights updated", "status": "ok"}


@with_fields()
async def finish(gateway: Gateway, request: Request, *, weight_version: Label | None = None) -> Json:
    served = gateway.first
    weights = _started(seen := await served.look(0))
    if weight_version is not None:
        await served.label(weights.weights_id, weight_version)
    await served.queue.control.add_transfer_call(weights, "finish")
    update = Update(version=weights.version, source=None)
    await await_loading(served.queue, update, seen, weights, gateway.timeout)
    return {"message": "Weight update finished"}


def _members(workers: list[WorkerStatus], init_info: Json) -> list[WorkerStatus]:
    """The workers that fill the trainer's group. One that came after the trainer asked for its size is left out."""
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


def _under_way(seen: Snapshot) -> WeightVersion | None:
    weights = seen.control.weights
    if weights is None or weights.transfer is None or not weights.transfer.is_native:
        return None
    is_pending = any(one.weights_id == weights.weights_id and one.fate == "pending" for one in seen.status.publications)
    return weights if is_pending else None


def _started(seen: Snapshot) -> WeightVersion:
    if (weights := _under_way(seen)) is None:
        refusal = f" The last one has failed: {seen.status.refusal}" if seen.status.refusal else ""
        raise VllmError(500, f"no update is under way; call /start_weight_update first.{refusal}")
    return weights


async def _abort_earlier_round(gateway: Gateway) -> Snapshot:
    """A trainer that has died in mid-transfer must not hold the fleet against its successor."""
    queue, deadline = gateway.first.queue, time.monotonic() + gateway.timeout
    if (weights := _under_way(seen := await gateway.first.look(0))) is not None:
        await queue.control.add_transfer_call(weights, "abort", "the trainer has begun again")
        async for seen in convergence.snapshots(queue):
            if time.monotonic() > deadline or not any(worker.state == "receiving" for worker in seen.status.workers):
                break
    return seen


async def _pass_on(gateway: Gateway, weights: WeightVersion, name: Literal["start", "update"], info: object) -> None:
    assert weights.transfer is not None
    control, what = gateway.first.queue.control, f"the transfer of version {weights.version}"
    try:
        id = await control.add_transfer_call(weights, name, info)
        await _await_all(gateway, what, weights.transfer.members, id, weights.weights_id)
    except RollqError as error:
        # One member that is missing stops the collective for all, so the others are let go.
        await control.add_transfer_call(weights, "abort", describe(error))
        raise


async def _await_all(gateway: Gateway, what: str, members: list[str], id: str, weights_id: str | None = None) -> None:
    """The others may hang in a collective once one has failed, so this raises at the first failure."""
    deadline = time.monotonic() + gateway.timeout
    async for answered, gone in answers(gateway.first.queue, id, members, weights_id):
        if gone:
            raise convergence.refusal(f"{what} has failed", gone)
        if not (silent := set(members).difference(answered)):
            return
        if time.monotonic() > deadline:
            raise ControlError(f"{listing(sorted(silent))} did not go on with {what} within {gateway.timeout:g} s")
