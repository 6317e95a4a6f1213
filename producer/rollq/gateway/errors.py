"""From rollq's errors to HTTP: a failed job's code, or else an exception's type, decides the status."""

from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response

from rollq.episodes.calls import CallRefused
from rollq.gateway.metrics import errors_sent
from rollq_schemas.errors import (
    ControlError,
    ControlTimeout,
    InvalidJob,
    JobConflict,
    QueueFull,
    RedisUnavailable,
    RollqError,
    WaitTimeout,
)
from rollq_schemas.jobs import ANTHROPIC_ROUTE
from rollq_schemas.results import Failure, Result

_CODES_BY_STATUS = {
    400: (
        *("invalid_request", "invalid_job", "context_length", "vocabulary", "no_experts", "max_turns", "max_tokens"),
        "bad_adapter",
    ),
    404: ("unsupported", "unknown_adapter"),
    409: ("id_in_use",),
    # SDKs retry a 409 or a 500, which for these would only delay the agent's end.
    410: ("episode_over", "stale", "lost_turn"),
    429: ("queue_full",),
    499: ("cancelled",),
    503: ("aborted",),
    504: ("deadline",),
}
_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPICS_TYPES = _TYPE_BY_STATUS | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
OVERFLOW = "context_length_exceeded"
"""Agents that shorten their history know an overflow by OpenAI's code for it."""


class ApiError(Exception):
    """An error in OpenAI's shape, whose `code` is a word."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPE_BY_STATUS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def body_for(self, path: str) -> dict[str, Any]:
        """In the shape of that route's API. Call it only to send the error, which this counts."""
        errors_sent.labels(self.code).inc()
        if ANTHROPIC_ROUTE not in path:
            return self.body()
        kind = _ANTHROPICS_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        # Anthropic's API has no codes, so its clients know an overflow by these words.
        message = f"prompt is too long: {self}" if self.code == OVERFLOW else str(self)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, path: str = "") -> Response:
        headers = {"retry-after": "1"} if self.status in (429, 503) else {}
        return Response(msgspec.json.encode(self.body_for(path)), self.status, headers, "application/json")


class VllmError(ApiError):
    """An error that vLLM's server would give too, in its shape, whose `code` is the status."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error", message)
        self._param = param

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.code, "param": self._param, "code": self.status}}


def from_exception(error: ApiError | RollqError) -> ApiError:
    match error:
        case ApiError():
            return error
        case CallRefused(failure=failure, is_repeated=True):
            # mini-swe-agent tries again for minutes after a 400, and stops at a 403.
            return ApiError(403, failure.code, failure.message)
        case CallRefused(failure=failure, response=response):
            code = OVERFLOW if failure.code == "context_length" else failure.code
            return ApiError(response.status if response else _status_of(failure), code, failure.message)
        case JobConflict():
            return ApiError(409, "request_id_in_use", "another request has this X-Request-Id; use a new one")
        case InvalidJob():
            return ApiError(400, "invalid_request", str(error))
        case ControlError():
            return VllmError(504 if isinstance(error, ControlTimeout) else 500, str(error))
        case QueueFull():
            return ApiError(429, "queue_full", "the queue is full; try again shortly")
        case WaitTimeout():
            return ApiError(504, "deadline", f"the gateway's --timeout sets a deadline, and {error}")
        case RedisUnavailable(__cause__=Exception()):
            # Its message holds the address of Redis, which is no business of an agent's.
            return ApiError(503, "queue_unavailable", "the gateway cannot reach Redis; try again, or see its log")
    return ApiError(503, "queue_unavailable", str(error))


def from_result(result: Result) -> ApiError:
    failure = result.error or Failure("no_response", "it has no response")
    if failure.code == "unknown_adapter":
        return VllmError(404, f"The model does not exist: {failure.message}", "model")
    return ApiError(_status_of(failure), failure.code, failure.message)


def no_such_model(name: str | None) -> VllmError:
    return VllmError(404, f"The model `{name}` does not exist.", "model")


def _status_of(failure: Failure) -> int:
    return next((status for status, codes in _CODES_BY_STATUS.items() if failure.code in codes), 500)
