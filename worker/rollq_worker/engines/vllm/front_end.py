"""vLLM's own HTTP application, called in this process with no socket."""

import asyncio
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest

from rollq_schemas.routes import ANTHROPIC_ROUTE, TOKEN_ROUTE
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import printable
from rollq_worker.engines.base import Exchange, Rejected
from rollq_worker.engines.vllm.recording import CURRENT, Call, RecordingClient

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_DISCONNECT_SECONDS = 2.0
_ROLLOUT_ROUTES = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/responses"),
    *(ANTHROPIC_ROUTE, TOKEN_ROUTE, "/invocations"),
)
_JSON = {"content-type": "application/json"}


def _build_app(flags: Any, tasks: Any, model_config: Any) -> Any:
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.serve.dev.server_info.api_router import attach_router

    # Checking API keys is the gateway's task. With this variable set, vLLM would refuse the worker's own calls.
    os.environ.pop("VLLM_API_KEY", None)
    # A response that one worker kept could not be found by the next request, so vLLM is to refuse what needs one.
    os.environ.pop("VLLM_ENABLE_RESPONSES_API_STORE", None)
    # With this set, a plugin would load any adapter that a request names, unchecked and unknown to the queue.
    os.environ.pop("VLLM_ALLOW_RUNTIME_LORA_UPDATING", None)
    flags.enable_scale_out = True
    attach_router(app := build_app(flags, tasks, model_config))
    # vLLM's handler of engine errors tells its server to exit, and without one would hide the error behind its own.
    app.state.server = SimpleNamespace()
    return app


def _modernised(body: dict[str, Any]) -> dict[str, Any]:
    """vLLM now ignores the `guided_*` fields, which would leave the output unconstrained."""
    guided = {name: body[f"guided_{name}"] for name in _GUIDED if body.get(f"guided_{name}") is not None}
    body = {name: value for name, value in body.items() if not name.startswith("guided_")}
    if guided:
        body["structured_outputs"] = body.get("structured_outputs") or guided
    return body


class FrontEnd:
    def __init__(self, llm: Any, flags: Any, client: RecordingClient, cap_max_tokens: bool) -> None:
        self._llm = llm
        self._flags = flags
        self._client = client
        self._cap_max_tokens = cap_max_tokens
        self._starting: asyncio.Task[Any] | None = None

    async def serve(self, exchange: Exchange) -> None:
        app, job, request = await self._app(), exchange.job, exchange.request
        call, body = Call(exchange, records=False), request.body
        headers = _JSON | {"x-request-id": job.id, "x-session-id": job.session or ""}
        headers.update((*request.headers.items(), *(job.trace or {}).items()))
        if isinstance(body, dict):
            if body.get("request_id"):
                del headers["x-request-id"]
            body = msgspec.json.encode(self._prepared(app, call, body))
        token = CURRENT.set(call)
        try:
            status = await _call(app, request.path, "", headers, body, exchange.respond, exchange.write)
        finally:
            CURRENT.reset(token)
        if status is None:
            name = printable(self._flags.served_model_name[0])
            raise Rejected("unsupported", f"{name} cannot serve {request.path}; use a queue whose model can")

    async def answer_at_once(self, path: str, query: str, body: dict[str, Any] | None) -> tuple[int, str]:
        answer, data = bytearray(), None if body is None else msgspec.json.encode(_modernised(body))
        status = await _call(await self._app(), path, query, _JSON, data, lambda *_: None, answer.extend)
        return status or 404, answer.decode()

    async def _app(self) -> Any:
        # The app is built at the first request, because a fleet that only makes rollouts need not pay for it.
        self._starting = self._starting or asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    async def _start(self) -> Any:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state

        tasks = await self._llm.get_supported_tasks()
        app = await in_background(_build_app, self._flags, tasks, self._llm.model_config)
        await init_app_state(self._client, app.state, self._flags, tasks)
        return app

    def _prepared(self, app: Any, call: Call, body: dict[str, Any]) -> dict[str, Any]:
        exchange, body = call.exchange, _modernised(body)
        call.records = exchange.request.path in _ROLLOUT_ROUTES and not body.get("use_beam_search")
        if self._cap_max_tokens and call.records:
            asked = [body[name] for name in _LENGTH_FIELDS if type(body.get(name)) is int and body[name] > 0]
            if asked:
                call.max_tokens = min(asked)
                # Ask for few tokens, to pass vLLM's check of the context. `RecordingClient` restores the limit.
                least = body["min_tokens"] if type(body.get("min_tokens")) is int else 1
                body |= {name: min(max(least, 1), min(asked)) for name in _LENGTH_FIELDS if name in body}
        known = app.state.openai_serving_models.lora_requests
        if exchange.adapter is not None:
            # This stub only makes vLLM accept the name and echo it. `RecordingClient` puts in the real adapter.
            name = body["model"] = exchange.adapter[0]
            known.setdefault(name, LoRARequest(lora_name=name, lora_int_id=1, lora_path=name))
        elif isinstance(body.get("model"), str):
            known.pop(body["model"], None)
        return body


async def _call(
    app: Any,
    path: str,
    query: str,
    headers: dict[str, str],
    body: bytes | None,
    respond: Callable[[int, str], None],
    write: Callable[[bytes], None],
) -> int | None:
    """Make one ASGI request, a GET if it has no body. Returns its status, or None if there is no such route."""
    status, unread, gone = 0, [body or b""], asyncio.Event()

    async def receive() -> dict[str, Any]:
        if unread:
            return {"type": "http.request", "body": unread.pop(), "more_body": False}
        await gone.wait()
        return {"type": "http.disconnect"}

    async def send(message: dict[str, Any]) -> None:
        nonlocal status
        if message["type"] == "http.response.start":
            status = message["status"]
            respond(status, dict(message["headers"]).get(b"content-type", b"").decode())
        else:
            write(message.get("body", b""))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET" if body is None else "POST",
        "scheme": "http",
        "path": path,
        "query_string": query.encode(),
        "headers": [(name.encode(), value.encode()) for name, value in headers.items() if value],
        "server": ("worker", 80),
    }
    answering = asyncio.create_task(app(scope, receive, send))
    try:
        await asyncio.shield(answering)
    except asyncio.CancelledError:
        # vLLM runs a handler in a task of its own, which only a disconnect stops.
        gone.set()
        if not status:
            await asyncio.wait([answering], timeout=_DISCONNECT_SECONDS)
        answering.cancel()
        await asyncio.gather(answering, return_exceptions=True)
        raise
    except Exception:
        # After it has answered with an error, the application raises that error again for a server's log.
        if status < 400:
            raise
    return status if "endpoint" in scope and status != 405 else None
