"""The table of the gateway's routes, and who may call which.

To add a route, write its handler and add a row to `ROUTES`. The row names an access level. Each address that the
gateway listens on has a guard for some of those levels, and serves only their routes.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Literal, NamedTuple, get_args

from starlette import routing
from starlette.applications import Starlette
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from rollq.gateway import areal, control, episodes, information, jobs, tokens, transfers
from rollq.gateway.control_key import (
    KEY_FORM,
    VARIABLE,
    check_control_key,
    check_no_key_in_path,
    noting_the_key,
    wrong_control_key,
)
from rollq.gateway.errors import ApiError, VllmError, from_exception
from rollq.gateway.queues import Gateway
from rollq.gateway.requests import Handler, Json, check_access
from rollq_schemas.episodes import MESSAGES_FIELD
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import ANTHROPIC_ROUTE, COUNT_ROUTE, TOKEN_ROUTE, WORKER_ROUTES, Route

Access = Literal["anyone", "client", "control", "agent", "reward"]
# These routes lie under an episode's URL. An agent's handler checks the caller against that episode.
_IN_AN_EPISODE = ("agent", "reward")
Guard = Callable[[Request], None]
Guards = dict[Access, Guard | None]


class HttpRoute(NamedTuple):
    access: Access
    methods: str
    paths: Collection[str]
    handler: Handler


async def _openapi(gateway: Gateway, request: Request) -> Json:
    vllms, served = await gateway.first.vllms_description(), request.app.state.served
    return vllms | {"paths": {path: vllms["paths"].get(path, {method: {}}) for path, method in served.items()}}


ROUTES = [
    HttpRoute("client", "POST", [path for path in get_args(Route) if path != TOKEN_ROUTE], jobs.api_request),
    HttpRoute("client", "POST", [TOKEN_ROUTE, tokens.SKYRL_ROUTE], tokens.generate),
    HttpRoute("client", "POST", ["/generate"], jobs.text_prompts),
    HttpRoute("client", "POST", ["/finish_session"], information.finish_session),
    HttpRoute("agent", "POST", [*MESSAGES_FIELD, COUNT_ROUTE], episodes.call),
    HttpRoute("agent", "GET", ["/v1/models"], episodes.models),
    HttpRoute("anyone", "GET", ["/episodes"], episodes.probe),
    HttpRoute("reward", "POST", ["/finish"], episodes.finish),
    HttpRoute("anyone", "GET POST", ["/health", "/health_generate", "/ping", "/ready"], information.health),
    HttpRoute("anyone", "GET", ["/healthz"], information.liveness),
    HttpRoute("anyone", "GET POST", ["/readyz"], information.readiness),
    HttpRoute("client", "GET", ["/v1/models"], information.models),
    HttpRoute("client", "GET", WORKER_ROUTES, information.from_a_worker),
    HttpRoute("client", "GET", ["/is_paused", "/is_sleeping"], information.is_paused),
    HttpRoute("client", "GET", ["/get_world_size"], information.world_size),
    HttpRoute("client", "GET", ["/weight_info"], information.weight_info),
    HttpRoute("client", "GET", ["/load"], information.load),
    HttpRoute("client", "GET", ["/metrics"], information.metrics),
    HttpRoute("client", "GET", ["/openapi.json"], _openapi),
    HttpRoute("control", "POST", ["/pause"], control.pause),
    HttpRoute("control", "POST", ["/resume"], control.resume),
    HttpRoute("control", "POST", ["/abort_requests"], control.abort_requests),
    HttpRoute("control", "POST", ["/sleep"], control.sleep),
    HttpRoute("control", "POST", ["/wake_up"], control.wake_up),
    HttpRoute("control", "POST", ["/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"], control.reset),
    HttpRoute("control", "POST", ["/start_profile", "/stop_profile"], control.profile),
    HttpRoute("control", "POST", ["/collective_rpc"], control.collective_rpc),
    HttpRoute("control", "POST", ["/update_weight_version"], control.label_weights),
    HttpRoute("control", "POST", ["/v1/load_lora_adapter"], control.load_adapter),
    HttpRoute("control", "POST", ["/load_lora_adapter", "/skyrl/v1/load_lora_adapter"], control.load_adapter),
    HttpRoute("control", "POST", ["/v1/unload_lora_adapter"], control.unload_adapter),
    HttpRoute("control", "POST", ["/init_weight_transfer_engine"], transfers.join),
    HttpRoute("control", "POST", ["/shutdown_weight_transfer_engine"], transfers.leave),
    HttpRoute("control", "POST", ["/start_weight_update"], transfers.start),
    HttpRoute("control", "POST", ["/update_weights"], transfers.update),
    HttpRoute("control", "POST", ["/finish_weight_update"], transfers.finish),
    HttpRoute("control", "POST", ["/areal_pause_generation"], areal.pause),
    HttpRoute("control", "POST", ["/areal_continue_generation"], areal.resume),
    HttpRoute("control", "POST", ["/areal_update_weights"], areal.update),
]

_NOT_KEPT = "workers keep no responses; send the whole input each time"
_ONE_ENGINE = "it is about one engine, and a fleet has many"
_SCALING = "a fleet grows and heals by itself; start or stop workers"
# These routes of vLLM and of trainers' own servers get status 501, with the reason.
REFUSED = {
    "/docs": "the gateway serves no pages; read /openapi.json",
    "/fetch_weights": "SkyRL's deltas would go around the checked load; use its nccl sync, or a folder",
    "/kv_event_sources": _ONE_ENGINE,
    "/release_kv_cache_memory": "a worker frees its memory as a whole; use /sleep, and /wake_up with tags",
    "/start_draft_weight_update": "an update holds the served model alone, and the draft model stays as it began",
    "/v1/realtime": "a job is one request and its answer, and cannot hold a WebSocket; use /v1/audio/transcriptions",
    "/weight_checker": "every load is checked already; `rollq verify` compares the weights with transformers",
    "/areal_update_weights_lora": "AReaL's client loads an adapter from disk through /v1/load_lora_adapter",
    **dict.fromkeys(areal.BROADCAST_ROUTES, "AReaL's broadcast needs its own vLLM; set actor.weight_update_mode=disk"),
    **dict.fromkeys(("/v1/responses/{response_id}", "/v1/responses/{response_id}/cancel"), _NOT_KEPT),
    **dict.fromkeys(("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status"), _ONE_ENGINE),
    **dict.fromkeys(("/scale_elastic_ep", "/is_scaling_elastic_ep"), _SCALING),
    **{f"{root}/fault_tolerance/{name}": _SCALING for root in ("", "/v1") for name in ("apply", "status")},
}
# A typing error should get its 404 soon, even if no worker says which routes its vLLM has.
_ASKING_SECONDS = 2.0


def main_app(gateway: Gateway, *, with_control: bool) -> Starlette:
    """As in vLLM, a probe needs no key."""
    client = partial(check_access, api_key=gateway.api_key)
    guards: Guards = {"anyone": None, "client": client, **_episode_guards(gateway)}
    if with_control:
        guards["control"] = _trainer_guard(gateway)
    if with_control and not gateway.control_key:
        why = f"agents could change the fleet at this address, so it serves no episodes; set {VARIABLE} for the gateway"
        guards["agent"] = _closed(why)
    return _application(gateway, guards)


def control_app(gateway: Gateway) -> Starlette:
    """For an address of the trainers' own. They use one URL for everything."""
    guard = _trainer_guard(gateway)
    return _application(gateway, {"anyone": None, "client": guard, "control": guard})


def episodes_app(gateway: Gateway) -> Starlette:
    return _application(gateway, _episode_guards(gateway))


def _trainer_guard(gateway: Gateway) -> Guard:
    """Without a control key, `rollq gateway` opens such an address on loopback only."""
    return check_control_key if gateway.control_key else partial(check_access, api_key=None)


def _episode_guards(gateway: Gateway) -> Guards:
    remedy = f"set {VARIABLE} where the gateway runs and send that key, or give the reward in Python"
    reward = check_control_key if gateway.control_key else _closed(f"a reward over HTTP needs a control key; {remedy}")
    return {"agent": check_no_key_in_path, "reward": reward}


def _closed(why: str) -> Guard:
    def refuse(request: Request) -> None:
        raise ApiError(404, "no_control_key", why)

    return refuse


class _RunToken(StringConvertor):
    """An episode's id may hold slashes, so only this form marks what follows it as a run."""

    regex = "[0-9a-f]{12}"


register_url_convertor("rollq_run", _RunToken())
_EPISODE_ROOTS = ("/episodes/{id:path}/runs/{run:rollq_run}", "/episodes/{id:path}")
# Anthropic's SDK adds /v1 itself, even to a base URL that has it.
_ANTHROPICS_ROOTS = (*(f"{root}/v1" for root in _EPISODE_ROOTS), *_EPISODE_ROOTS)


def _application(gateway: Gateway, guards: Guards) -> Starlette:
    app = Starlette(exception_handlers={HTTPException: _unknown_url})
    app.add_middleware(noting_the_key, gateway.control_key)
    app.router.redirect_slashes = False
    rows = [row for row in ROUTES if row.access in guards]
    listed = (row for row in rows if row.access not in _IN_AN_EPISODE and row.handler not in (_openapi, episodes.probe))
    app.state.served = {path: row.methods.split()[0].lower() for row in listed for path in row.paths}
    if "client" in guards:
        off = "this route changes the fleet; start the gateway with --control, or use its --control-port"
        rows += [_refusal(row.paths, 404, off) for row in ROUTES if row.access == "control" and "control" not in guards]
        rows += [_refusal([path], 501, f"rollq does not serve {path}: {why}") for path, why in REFUSED.items()]
        rows.append(HttpRoute("client", "GET POST", ["/{path:path}"], _other_path))
    by_queue = _queue_roots(gateway) | {"": gateway}
    for row in rows:
        for path in row.paths:
            by_episode = _ANTHROPICS_ROOTS if path.startswith(ANTHROPIC_ROUTE) else _EPISODE_ROOTS
            roots = dict.fromkeys(by_episode, gateway) if row.access in _IN_AN_EPISODE else by_queue
            for root, its_gateway in roots.items():
                handle = partial(_handle, its_gateway, row, guards[row.access], path)
                app.routes.append(routing.Route(root + path, handle, methods=row.methods.split()))
    return app


def _queue_roots(gateway: Gateway) -> dict[str, Gateway]:
    """Trainers take a URL for each model and assume that it serves no other, so each queue gets a root of its own."""
    return {f"/queues/{served.queue.name}": gateway.with_only(served) for served in gateway.queues}


async def _handle(gateway: Gateway, row: HttpRoute, guard: Guard | None, path: str, request: Request) -> Response:
    """What every route does around its own work."""
    request.state.route = path
    request.state.label = f"/episodes/ID{path}" if row.access in _IN_AN_EPISODE else path
    try:
        if guard is not None:
            guard(request)
        with control.changing(gateway) if row.access == "control" else contextlib.nullcontext():
            answer = await row.handler(gateway, request)
    except (ApiError, RollqError) as error:
        return from_exception(error).response(path)
    except ClientDisconnect:
        return Response(status_code=499)
    return answer if isinstance(answer, Response) else Response() if answer is None else JSONResponse(answer)


def _refusal(paths: Collection[str], status: int, why: str) -> HttpRoute:
    async def refuse(gateway: Gateway, request: Request) -> None:
        raise VllmError(status, why)

    return HttpRoute("anyone", "GET POST", paths, refuse)


async def _other_path(gateway: Gateway, request: Request) -> Response:
    """The workers' vLLM may be newer than this rollq, or have a plugin's routes."""
    if (path := f"/{request.path_params['path']}") in request.app.state.served:
        raise HTTPException(405)
    first, _, rest = path.removeprefix("/").partition("/")
    is_a_route = f"/{rest}" in request.app.state.served or rest.startswith(("episodes/", "queues/"))
    if KEY_FORM.fullmatch(first) and is_a_route:
        raise wrong_control_key()
    if first == "queues":
        raise ApiError(404, "unknown_queue", "the gateway has no such queue; start it with a --queue of that name")
    with contextlib.suppress(ApiError, TimeoutError):
        if path in (await asyncio.wait_for(gateway.first.vllms_description(), _ASKING_SECONDS))["paths"]:
            why = f"the workers' vLLM has {path}, and rollq does not know what it does; upgrade rollq"
            return VllmError(501, why).response()
    raise HTTPException(404)


async def _unknown_url(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    unknown = ApiError(error.status_code, "unknown_url", f"the gateway serves no {request.method} on this path")
    return unknown.response(request.url.path)
