"""From an HTTP request to a job, within the limits on its size and shape."""

import asyncio
import re
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request

from rollq.gateway.errors import ApiError, VllmError
from rollq_schemas.codec.json_limits import check_json
from rollq_schemas.jobs import Job, new_id
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import printable

T = TypeVar("T")

_FORM = "multipart/form-data"
_MAX_FORM_PARTS = 1000
_SILENCE_SECONDS = 60.0
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]+\r\n){0,8}\r\n([^\r\n]*)')
_BOUNDARY = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)


class Received(NamedTuple):
    job: Job
    """It has all but what is to be done, and has yet to be checked."""
    body: dict[str, Any] | bytes
    headers: dict[Any, str]
    """Those that the worker needs."""
    size: int
    model: object
    wished_id: object
    """The body's `request_id`."""


async def receive(request: Request, timeout: float) -> Received:
    data = await _read_body(request)
    return await off_loop(len(data), _received, request, data, timeout)


async def read_as(request: Request, kind: type[T]) -> T:
    """An empty body stands for one without fields."""
    data = await _read_body(request)
    return checked(await off_loop(len(data), _fields, data or b"{}", ""), kind)


def checked(fields: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise VllmError(400, printable(str(error))) from None


async def read_json(request: Request) -> tuple[dict[str, Any], int]:
    data = await _read_body(request)
    return await off_loop(len(data), _fields, data, ""), len(data)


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


def _check_shape(data: bytes, content_type: str, is_form: bool) -> None:
    try:
        if not is_form:
            check_json(data)
        elif (found := _BOUNDARY.search(content_type)) and data.count(
            b"--" + found[1].encode("latin-1")
        ) > _MAX_FORM_PARTS + 1:
            raise ValueError(f"the form has over {_MAX_FORM_PARTS:,} parts")
    except ValueError as error:
        raise ApiError(413, "request_too_large", f"the body is past a limit: {error}") from None


def _fields(data: bytes, content_type: str) -> dict[str, Any]:
    is_form = content_type.startswith(_FORM)
    _check_shape(data, content_type, is_form)
    try:
        return {} if is_form else msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        message = f"the body must be a JSON object in UTF-8, with no lone surrogate: {error}"
        raise ApiError(400, "invalid_request", message) from None


def _received(request: Request, data: bytes, timeout: float) -> Received:
    headers: Any = request.headers
    is_form, fields = headers.get("content-type", "").startswith(_FORM), _fields(data, headers.get("content-type", ""))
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
        deadline=timeout,
        trace=trace or None,
    )
    # As in vLLM, the header's id goes before the body's.
    if headers.get("x-request-id") and fields.get("request_id"):
        fields["request_id"] = job.id
    passed = ("x-data-parallel-rank", *(["content-type"] if is_form else []))
    named = _FORM_MODEL.search(data) if is_form else None
    return Received(
        job=job,
        body=data if is_form else fields,
        headers={name: headers[name] for name in passed if name in headers},
        size=len(data),
        model=named[1].decode(errors="replace") if named else fields.get("model"),
        wished_id=None if headers.get("x-request-id") else fields.get("request_id"),
    )
