"""The routes that change the first queue's fleet, in the words of vLLM, SkyRL and prime-rl."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from rollq import convergence
from rollq.client.weight_calls import without_adapter
from rollq.gateway.errors import VllmError
from rollq.gateway.queues import Gateway, Served, as_field, live_adapters
from rollq.gateway.requests import Json, checked, with_fields
from rollq.weights.publishing import Update
from rollq_schemas.control import PauseMode, WakeTag
from rollq_schemas.errors import ControlError, ControlTimeout, RollqError
from rollq_schemas.queue.control import Change, Snapshot

Mode = Literal["abort", "wait", "keep"]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
Label = Annotated[str, msgspec.Meta(max_length=256)]

# An abort ends only the gateways' own requests. The jobs of other clients stand still, and go on afterwards.
_PAUSES: dict[Mode, PauseMode] = {"abort": "freeze", "wait": "wait", "keep": "freeze"}
# vLLM's answers name a request by the client's own id, after one of these prefixes.
_ID_IN_AN_ANSWER = re.compile(r"(?:chatcmpl|cmpl|generate-tokens)-(.+)")
# Other gateways learn of an unload within a second, and may accept requests for the adapter until then.
_UNLOAD_SECONDS = 2.0


@contextlib.contextmanager
def changing(gateway: Gateway) -> Iterator[None]:
    """Around every control call, so that the next request sees what the call has changed."""
    try:
        yield
    except ValueError as error:
        # The client's control calls refuse a wrong argument with this.
        raise error if isinstance(error, RollqError) else VllmError(400, str(error)) from None
    finally:
        gateway.first.forget()


@with_fields(in_query=True)
async def pause(
    gateway: Gateway,
    request: Request,
    *,
    mode: Mode = "abort",
    clear_cache: bool = True,
    wait_for_inflight_requests: bool = False,
) -> Json:
    mode = "wait" if wait_for_inflight_requests else mode
    await gateway.first.remember(lambda _: {"keep_cache": mode == "keep" and not clear_cache})
    await pause_fleet(gateway, mode, clear_cache=clear_cache)
    return {"status": "paused"}


async def pause_fleet(gateway: Gateway, mode: Mode, *, clear_cache: bool = True) -> None:
    """New requests wait for the end of the pause. vLLM's latest releases refuse them, which can end a trainer's run."""
    await gateway.first.client.pause(_PAUSES[mode], clear_cache=clear_cache, timeout=gateway.timeout)
    if mode == "abort":
        await abort(gateway)


async def abort(gateway: Gateway, ids: list[str] | None = None) -> int:
    """End these requests, or those of all gateways, with their tokens so far. Returns how many there were.

    Without a worker nobody can write their answers, so they then get them from the next worker that starts.
    """
    queue, deadline = await gateway.first.queue.ready(), time.monotonic() + gateway.timeout
    aborted = await queue.jobs.abort(ids)
    async for seen in convergence.snapshots(queue):
        if not ((left := await queue.jobs.count_aborted()) and convergence.engaged(seen)):
            break
        if time.monotonic() > deadline:
            why = await queue.explanation()
            raise VllmError(504, f"{left} aborted requests had no answer after {gateway.timeout:g} s{why}")
    return len(aborted)


@with_fields()
async def abort_requests(gateway: Gateway, request: Request, *, request_ids: list[Name] | None = None) -> Json:
    ids = request_ids or []
    inner = [found[1] for id in ids if (found := _ID_IN_AN_ANSWER.fullmatch(id))]
    return {"status": "aborted", "aborted": await abort(gateway, ids + inner or None)}


async def resume(gateway: Gateway, request: Request) -> Json:
    await gateway.first.client.resume(timeout=gateway.timeout)
    return {"status": "resumed"}


@with_fields(in_query=True)
async def sleep(
    gateway: Gateway,
    request: Request,
    *,
    level: Literal[0, 1, 2] = 1,
    mode: Mode = "abort",
    tags: str = "",
    reset_connector: bool = True,
) -> None:
    """SkyRL's `tags` name what is to sleep. An engine sleeps as a whole, in vLLM too."""
    if level == 0:
        await pause_fleet(gateway, mode, clear_cache=False)
        return
    if mode == "abort":
        await abort(gateway)
    await gateway.first.client.sleep(level, mode="wait" if mode == "wait" else "handback", timeout=gateway.timeout)


async def wake_up(gateway: Gateway, request: Request) -> None:
    tags = checked(request.query_params.getlist("tags"), list[Literal[WakeTag, "scheduling"]])
    memory = [tag for tag in tags if tag != "scheduling"]
    # A worker that wakes without weights is no error here, since a trainer may send them next.
    await gateway.first.client._wake(memory if tags else None, None, gateway.timeout, wait=True)
    # In vLLM, an engine that has all its memory back runs again, whatever had paused it.
    if not (await gateway.first.look(0)).status.asleep:
        await resume(gateway, request)


async def reset(gateway: Gateway, request: Request) -> Json:
    await gateway.first.client.reset_prefix_cache(timeout=gateway.timeout)
    return {"success": True}


async def profile(gateway: Gateway, request: Request) -> None:
    client = gateway.first.client
    call = client.start_profile if request.state.route == "/start_profile" else client.stop_profile
    await call(timeout=gateway.timeout)


@with_fields()
async def collective_rpc(
    gateway: Gateway,
    request: Request,
    *,
    method: Name,
    args: tuple[Any, ...] = (),
    kwargs: Json | None = None,
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None,
) -> Json:
    if method == "reload_weights":
        if args or kwargs is None or kwargs.keys() != {"weights_path"}:
            raise VllmError(400, 'reload_weights takes its folder as "kwargs": {"weights_path": ...}, and no more')
        await load_folder(gateway, checked(kwargs["weights_path"], str))
        return {"results": [None]}
    by_worker = await gateway.first.client.collective_rpc(method, args, kwargs, timeout=timeout or gateway.timeout)
    values = [value for _, ranks in sorted(by_worker.items()) for value in ranks]
    return {"results": [one if one is None or isinstance(one, dict | list) else str(one) for one in values]}


def next_update(seen: Snapshot, source: str | None) -> Update:
    """As in vLLM, running requests go on under the new weights, and over their cache if the pause has said so."""
    keep_cache = seen.control.gateway.keep_cache and seen.control.pauses.get(None) == "freeze"
    return Update(version=(seen.status.version or 0) + 1, source=source, mode="interrupt", keep_cache=keep_cache)


async def load_folder(gateway: Gateway, folder: str) -> None:
    await gateway.first.client._publish(next_update(await gateway.first.look(0), folder), gateway.timeout, wait=True)


@with_fields()
async def label_weights(gateway: Gateway, request: Request, *, new_version: Label) -> Json:
    if (weights_id := (await gateway.first.look(0)).status.weights_id) is None:
        raise gateway.first.no_worker()
    await gateway.first.label(weights_id, new_version)
    return {"success": True, "new_version": new_version}


@with_fields()
async def load_adapter(
    gateway: Gateway,
    request: Request,
    *,
    lora_name: Name,
    lora_path: Name | None = None,
    load_inplace: bool = False,
    in_memory: bool = False,
    is_3d_lora_weight: bool = False,
) -> Json | Response:
    """On the paths of SkyRL and prime-rl, it always replaces an adapter of the same name, and answers in JSON."""
    served, is_vllms = gateway.first, request.state.route == "/v1/load_lora_adapter"
    if lora_path is None and not in_memory:
        raise VllmError(400, "Both 'lora_name' and 'lora_path' must be provided.")
    if lora_path is None or in_memory or is_3d_lora_weight:
        why = "an adapter is checked as peft saves it, so neither in_memory nor is_3d_lora_weight applies"
        raise VllmError(400, f"{why}; give just lora_name, and a lora_path that the workers can read")
    _remove_retired_adapters(served)
    seen = await served.look(0)
    if lora_name in served.names:
        raise VllmError(400, f"'{lora_name}' is the base model's name; give the adapter another")
    # Adapters outlive a trainer here, and one that starts again writes its folders anew and loads the same names.
    is_anothers = lora_name in live_adapters(seen) and seen.control.adapters[lora_name].source != lora_path
    if is_anothers and is_vllms and not load_inplace:
        remedy = "It came from another folder; set 'load_inplace' to True, or run `rollq adapter unload` first."
        raise VllmError(400, f"The lora adapter '{lora_name}' has already been loaded. {remedy}")
    # Some trainers give each step's adapter a new name, so the versions count across names.
    versions = [*seen.status.adapters.values(), *(one.version for one in seen.status.publications if one.adapter)]
    try:
        await served.client.load_adapter(lora_name, max(versions, default=0) + 1, lora_path, timeout=gateway.timeout)
    except ControlError as error:
        # TRL takes vLLM's 404 for a missing route, and would hide the reason.
        raise error if isinstance(error, ControlTimeout) else VllmError(400, str(error)) from None
    if is_vllms:
        return PlainTextResponse(f"Success: LoRA adapter '{lora_name}' added successfully.")
    return {"status": "ok", "lora_name": lora_name}


@with_fields()
async def unload_adapter(
    gateway: Gateway, request: Request, *, lora_name: Name, lora_int_id: int | None = None
) -> Response:
    """As in vLLM, accepted requests outlive this. The adapter is only retired, and goes once no job names it."""
    if lora_name not in live_adapters(seen := await gateway.first.look(0)):
        raise VllmError(404, f"The lora adapter '{lora_name}' cannot be found.")
    weights_id = seen.control.adapters[lora_name].weights_id
    await gateway.first.remember(lambda now: {"retired": _marked(now) | {lora_name: weights_id}})
    _remove_retired_adapters(gateway.first)
    return PlainTextResponse(f"Success: LoRA adapter '{lora_name}' removed successfully.")


def _marked(seen: Snapshot) -> dict[str, str]:
    """The weights id that was retired under each name that is still loaded."""
    return {name: id for name, id in seen.control.gateway.retired.items() if name in seen.control.adapters}


def _retired(seen: Snapshot) -> dict[str, str]:
    """An adapter that has been replaced since is not among these, unless its replacement is refused."""
    return {name: id for name, id in _marked(seen).items() if seen.control.adapters[name].weights_id == id}


def _remove_retired_adapters(served: Served) -> None:
    """Remove them in the background as they fall out of use, even those that a dead gateway had retired."""

    def plan(unused: set[tuple[str, str]], seen: Snapshot) -> Change | None:
        if not (going := unused.intersection(_retired(seen).items())):
            return None
        state = replace(seen.control.gateway, retired=dict(_marked(seen).items() - going))
        return Change({field: "" for name, _ in going for field in without_adapter(name)} | as_field(state))

    async def remove() -> None:
        while due := _retired(await served.look(0)):
            await asyncio.sleep(_UNLOAD_SECONDS)
            in_use = await served.queue.control.adapters_in_use(list(due))
            await convergence.change(served.queue, partial(plan, {one for one in due.items() if one[0] not in in_use}))

    if not served.unloading.is_busy:
        served.unloading.spawn(remove())
