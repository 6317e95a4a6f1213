"""The gateway's routes, and who may call which."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from rollq.client import Client
from rollq.gateway import prompts
from rollq.gateway.access import check_access, check_no_browser
from rollq.gateway.control import ControlRoutes
from rollq.gateway.episodes import EpisodeRoutes
from rollq.gateway.errors import ApiError, VllmError
from rollq.gateway.forwarding import Forwarding
from rollq.gateway.handling import Handler, application, route, unknown_route
from rollq.gateway.information import Information
from rollq.gateway.queues import Queues
from rollq.gateway.refusals import REFUSED
from rollq.gateway.running import Runs
from rollq.gateway.token_requests import SKYRL_ROUTE
from rollq.gateway.tokens import TokenRoutes
from rollq_schemas import jobs
from rollq_schemas.routes import TOKEN_ROUTE, WORKER_ROUTES

Guard = Callable[[Request], None]

_ASKING_SECONDS = 2.0
_HEALTH_ROUTES = ("/health", "/health_generate", "/ping", "/ready", "/readyz")
_CONTROL_IS_OFF = "this route changes the fleet; start the gateway with --control, or use its --control-port"


class Gateway:
    """`others` are further queues, which a request's `model` may choose. With `control`, `app` changes the fleet."""

    def __init__(
        self,
        client: Client,
        api_key: str | None,
        timeout: float,
        *,
        others: Sequence[Client] = (),
        control: bool = False,
    ) -> None:
        queues, runs = Queues([client, *others], timeout), Runs()
        forwarding, self._information = Forwarding(queues, runs, timeout), Information(queues)
        tokens, information = TokenRoutes(queues, runs, forwarding, timeout), self._information
        self._first, self._control = queues.first, ControlRoutes(queues.first, timeout).handlers
        self._posts: dict[str, Handler] = {
            **dict.fromkeys(get_args(jobs.Route), forwarding.handle),
            **dict.fromkeys((TOKEN_ROUTE, SKYRL_ROUTE), tokens.handle),
            "/generate": partial(prompts.generate, queues, timeout),
            "/finish_session": _finish_session,
        }
        self._gets: dict[str, Handler] = {
            **dict.fromkeys(WORKER_ROUTES, information.from_a_worker),
            **dict.fromkeys(("/is_paused", "/is_sleeping"), information.is_held),
            "/v1/models": information.models,
            "/get_world_size": information.world_size,
            "/weight_info": information.weight_info,
            "/load": information.load,
            "/metrics": information.metrics,
        }
        ledger_of = partial(forwarding.ledger, queues.first)
        episodes = EpisodeRoutes(client._queue, ledger_of, api_key, timeout, opens=True)
        self.app = application([*episodes.routes, *self._routes(partial(check_access, api_key=api_key), control)])

    def control_app(self, *, on_loopback: bool) -> Starlette:
        """For an address that only trainers can reach. They send no key, and use one URL for everything."""
        return application(self._routes(partial(check_access, api_key=None) if on_loopback else check_no_browser, True))

    def _routes(self, guard: Guard, control: bool) -> list[Route]:
        posts = self._posts | (self._control if control else {})
        methods = dict.fromkeys(posts, "post") | dict.fromkeys((*self._gets, *_HEALTH_ROUTES), "get")
        gets = self._gets | {"/openapi.json": partial(self._openapi, methods)}
        off = {} if control else dict.fromkeys(self._control, (404, _CONTROL_IS_OFF))
        refused = off | {path: (501, f"rollq does not serve {path}: {why}") for path, why in REFUSED.items()}
        return [
            # As in vLLM, a probe needs no key.
            *(route(path, self._information.health, "GET", "POST") for path in _HEALTH_ROUTES),
            *(route(path, _guarded(guard, handler)) for path, handler in posts.items()),
            *(route(path, _guarded(guard, handler), "GET") for path, handler in gets.items()),
            *(route(path, partial(_refuse, *refusal), "GET", "POST") for path, refusal in refused.items()),
            route("/{path:path}", _guarded(guard, partial(self._unknown, methods)), "GET", "POST"),
        ]

    async def _openapi(self, methods: dict[str, str], request: Request) -> Response:
        vllms = await self._first.vllms_description()
        paths = {path: vllms["paths"].get(path, {method: {}}) for path, method in methods.items()}
        return JSONResponse(vllms | {"paths": paths})

    async def _unknown(self, methods: dict[str, str], request: Request) -> Response:
        """The workers' vLLM may be newer than this rollq, or have a plugin's routes."""
        if (path := request.url.path) in methods:
            raise unknown_route(request, 405)
        if path.strip("/") and path.endswith("/"):
            return RedirectResponse(request.url.replace(path=path.rstrip("/")))
        known = False
        with contextlib.suppress(ApiError, TimeoutError):
            known = path in (await asyncio.wait_for(self._first.vllms_description(), _ASKING_SECONDS))["paths"]
        if known:
            raise VllmError(501, f"the workers' vLLM has {path}, and rollq does not know what it does; upgrade rollq")
        raise unknown_route(request)


def _guarded(guard: Guard, handler: Handler) -> Handler:
    async def handle(request: Request) -> Response:
        guard(request)
        return await handler(request)

    return handle


async def _refuse(status: int, why: str, request: Request) -> Response:
    raise VllmError(status, why)


async def _finish_session(request: Request) -> Response:
    """SkyRL's router frees a session's place by this. A session holds no place here."""
    return JSONResponse({"status": "ok"})
