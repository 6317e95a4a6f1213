"""From an HTTP request to a job, within the limits on its size and shape."""

import asyncio
import re
from typing import Any

import msgspec
from starlette.requests import Request

from rollq.gateway.errors import ApiError
from rollq_schemas.codec.json_limits import check_json
from rollq_schemas.jobs import ApiRequest, Job, new_id
from rollq_schemas.limits import MAX_JOB_BYTES
from rollq_schemas.runtime.tasks import off_loop

_FORM = "multipart/form-data"
_MAX_FORM_PARTS = 1000
_SILENCE_SECONDS = 60.0
_BOUNDARY = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)


async def read_job(request: Request, timeout: float) -> tuple[Job, int]:
    """The job, which has yet to be checked, and the size of its body."""
    data = await _read_body(request)
    return await off_loop(len(data), _job, request, data, timeout), len(data)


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


def _job(request: Request, data: bytes, timeout: float) -> Job:
    headers: Any = request.headers
    is_form, fields = headers.get("content-type", "").startswith(_FORM), _fields(data, headers.get("content-type", ""))
    try:
        priority = int(headers.get("x-vllm-priority", fields.get("priority") or 0))
    except (ValueError, TypeError) as error:
        raise ApiError(400, "invalid_request", f"a priority must be an integer: {error}") from None
    passed: Any = ("x-data-parallel-rank", *(["content-type"] if is_form else []))
    trace: Any = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
    path: Any = request.scope["route"].path
    return Job(
        id=headers.get("x-request-id") or new_id(),
        request=ApiRequest(
            path, data if is_form else fields, {name: headers[name] for name in passed if name in headers}
        ),
        priority=priority,
        session=fields.get("session_id") or headers.get("x-session-id") or None,
        tag=headers.get("x-rollq-tag") or None,
        deadline=timeout,
        trace=trace or None,
    )
