"""Errors in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response

from rollq.client.episodes.calls import CallRefused
from rollq_schemas.errors import ControlError, ControlTimeout, InvalidJob, JobConflict, QueueFull, RollqError
from rollq_schemas.results import Result

_RETRY_SECONDS = 1
_STATUS_BY_CODE = {"unsupported": 404, "unknown_adapter": 404, "deadline": 504, "cancelled": 499, "no_experts": 400}
# SDKs retry a 409 or a 500, which for these would only delay the agent's end.
_STATUS_BY_CODE |= {"episode_over": 410, "stale": 410, "lost_turn": 410}
_STATUS_BY_CODE |= dict.fromkeys(
    ("invalid_request", "invalid_job", "context_length", "vocabulary", "max_turns", "max_tokens"), 400
)
_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPE_BY_STATUS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self) -> Response:
        headers = {"retry-after": str(_RETRY_SECONDS)} if self.status in (429, 503) else {}
        return Response(msgspec.json.encode(self.body()), self.status, headers, "application/json")


class VllmError(ApiError):
    """An error that vLLM's server would give too, in its form."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error", message)
        self._param = param

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.code, "param": self._param, "code": self.status}}


def no_such_model(name: str) -> ApiError:
    return VllmError(404, f"The model `{name}` does not exist.", "model")


def from_exception(error: RollqError) -> ApiError:
    match error:
        case CallRefused(failure=failure, response=response):
            status = response.status if response else _STATUS_BY_CODE.get(failure.code, 500)
            # Agents that shorten their history know an overflow by OpenAI's code for it.
            return ApiError(status, failure.code.replace("context_length", "context_length_exceeded"), failure.message)
        case JobConflict():
            return ApiError(409, "request_id_in_use", "another request has this X-Request-Id; use a new one")
        case InvalidJob():
            return ApiError(400, "invalid_request", str(error))
        case ControlError():
            return VllmError(504 if isinstance(error, ControlTimeout) else 500, str(error))
        case QueueFull():
            return ApiError(429, "queue_full", "the queue is full; try again shortly")
    return ApiError(503, "queue_unavailable", str(error))


def from_result(result: Result) -> ApiError:
    code, message = (result.error.code, result.error.message) if result.error else ("no_response", "it has no response")
    return ApiError(_STATUS_BY_CODE.get(code, 500), code, message)
