"""Reading an HTTP request: who sent it, its fields within the limits on size and shape, and the job that it implies."""

import asyncio
import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeGuard, TypeVar
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from rollq.gateway.errors import ApiError, VllmError
from rollq.gateway.queues import Gateway
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.jobs import Job, new_id
from rollq_schemas.limits import MAX_JOB_BYTES, check_json
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import printable

T = TypeVar("T")
Json = dict[str, Any]
Handler = Callable[[Gateway, Request], Awaitable[object]]
"""It returns a response, or a dict to be sent as JSON, or None for an empty answer."""

# Starlette allows a form this many files, and a worker should not have to parse more.
_MAX_FORM_PARTS = 1000
# A client that stalls in the middle of its body would otherwise hold that memory for ever.
_SILENCE_SECONDS = 60.0
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]+\r\n){0,8}\r\n([^\r\n]*)')
_BOUNDARY = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def check_access(request: Request, api_key: str | None) -> None:
    if request.state.has_control_key:
        return
    if api_key:
        # Anthropic's SDK has a header of its own.
        offered = (bearer_token(request.headers), request.headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in offered):
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")
        return
    # Without a key, a web page in a browser on this machine must not be able to use the fleet.
    try:
        names = [urlsplit(f"//{request.headers.get('host', '')}").hostname]
        names += [urlsplit(origin).hostname for origin in request.headers.getlist("origin")]
    except ValueError:
        names = [None]
    if not all(map(is_loopback, names)):
        raise ApiError(403, "forbidden", "without an API key the gateway answers only to localhost")


async def unless_it_leaves(request: Request, work: Awaitable[T]) -> T:
    """Cancel the work if the client disconnects. The body must have been read."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        is_done = not task.cancel()
    if not is_done:
        raise ClientDisconnect
    return task.result()


def with_fields(*, in_query: bool = False) -> Callable[[Callable[..., Awaitable[object]]], Handler]:
    """Fill a handler's keyword-only parameters from the JSON body or the query. Any other field there is refused."""

    def decorate(handler: Callable[..., Awaitable[object]]) -> Handler:
        own = [one for one in inspect.signature(handler).parameters.values() if one.kind is one.KEYWORD_ONLY]
        fields = [(p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default) for p in own]
        kind = msgspec.defstruct("Fields", fields, kw_only=True, forbid_unknown_fields=True)

        async def handle(gateway: Gateway, request: Request) -> object:
            given = dict(request.query_params) if in_query else (await read_json(request, if_empty=b"{}"))[0]
            return await handler(gateway, request, **msgspec.structs.asdict(checked(given, kind)))

        return handle

    return decorate


def checked(fields: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise VllmError(400, printable(str(error))) from None


async def read_json(request: Request, if_empty: bytes = b"") -> tuple[Json, int]:
    """The body's fields, and its size in bytes."""
    data = await _read_body(request) or if_empty
    return await off_loop(len(data), _fields, data), len(data)


class Received(NamedTuple):
    """A request that is to become a job."""

    job: Job
    """It has the id, priority, session, tag and trace. It has no prompt yet, and is unchecked."""
    body: Json | bytes
    """Bytes are a multipart form."""
    headers: dict[Any, str]
    """Those that vLLM's serving code needs."""
    size: int
    model: str | None
    wished_id: str | None
    """The body's `request_id`, if it can be a job's id. The job takes it unless another has."""
    is_repeatable: bool
    """It has an X-Request-Id, under which its client may send it again."""
    is_resent: bool
    timeout: float


async def receive(request: Request, timeout: float) -> Received:
    headers: Any = request.headers
    passed = {name: headers[name] for name in ["x-data-parallel-rank"] if name in headers}
    body: Json | bytes
    if (content_type := headers.get("content-type", "")).startswith("multipart/form-data"):
        body, passed["content-type"] = await _read_body(request), content_type
        fields, size = await off_loop(len(body), _form_fields, body, content_type), len(body)
    else:
        fields, size = await read_json(request)
        body = fields
    try:
        priority = int(headers.get("x-vllm-priority", fields.get("priority") or 0))
    except (ValueError, TypeError) as error:
        raise ApiError(400, "invalid_request", f"a priority must be an integer: {error}") from None
    trace: Any = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
    job = Job(
        id=headers.get("x-request-id") or new_id(),
        priority=priority,
        session=fields.get("session_id") or headers.get("x-session-id") or None,
        tag=headers.get("x-rollq-tag") or None,
        trace=trace or None,
    )
    model, wished_id = fields.get("model"), fields.get("request_id")
    # As in vLLM, the header's id goes before the body's.
    if (is_repeatable := bool(headers.get("x-request-id"))) and wished_id:
        fields["request_id"], wished_id = job.id, None
    model, wished_id = model if isinstance(model, str) else None, wished_id if is_name(wished_id) else None
    return Received(job, body, passed, size, model, wished_id, is_repeatable, is_resent(request), timeout)


def is_resent(request: Request) -> bool:
    """The OpenAI and Anthropic SDKs, and most frameworks on them, count their own retries in this header."""
    return request.headers.get("x-stainless-retry-count", "0") != "0"


def is_name(value: object) -> TypeGuard[str]:
    try:
        check_name("a name", value)
    except ValueError:
        return False
    return True


async def _read_body(request: Request) -> bytes:
    chunks, size, clock = [], 0, asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(_SILENCE_SECONDS) as limit:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > MAX_JOB_BYTES:
                    raise ApiError(413, "request_too_large", "the request is over the limit of 64 MiB")
                limit.reschedule(clock() + _SILENCE_SECONDS)
    except TimeoutError:
        raise ApiError(408, "request_timeout", f"no more of the body came for {_SILENCE_SECONDS:g} s") from None
    return b"".join(chunks)


def _fields(data: bytes) -> Json:
    try:
        check_json(data)
    except ValueError as error:
        raise ApiError(413, "request_too_large", f"the body is past a limit: {error}") from None
    try:
        return msgspec.json.decode(data, type=Json)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        message = f"the body must be a JSON object in UTF-8, with no lone surrogate: {error}"
        raise ApiError(400, "invalid_request", message) from None


def _form_fields(data: bytes, content_type: str) -> Json:
    """The worker parses a form. The gateway needs only its model."""
    if (found := _BOUNDARY.search(content_type)) and data.count(
        f"--{found[1]}".encode("latin-1")
    ) > _MAX_FORM_PARTS + 1:
        raise ApiError(413, "request_too_large", f"the form is past a limit: it has over {_MAX_FORM_PARTS:,} parts")
    return {"model": named[1].decode(errors="replace")} if (named := _FORM_MODEL.search(data)) else {}
