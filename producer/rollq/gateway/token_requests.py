"""A request of the token route as a job, where a job can express it."""

import msgspec
from msgspec.structs import replace
from starlette.requests import Request

from rollq.gateway.errors import VllmError
from rollq.gateway.requests import checked
from rollq.gateway.token_choices import Dialect, Json
from rollq_schemas.jobs import Job, Sampling
from rollq_schemas.routes import TOKEN_ROUTE

SKYRL_ROUTE = "/skyrl/v1/generate"

# These settings concern only the text, or the form in which vLLM's engine hands its output to its own server.
_OF_NO_CONSEQUENCE = ("output_kind", "flat_logprobs", "skip_clone", "detokenize", "spaces_between_special_tokens")
_SUPPORT, _SUPPORT_LOGPROBS = "return_sample_support", "return_sample_support_logprobs"


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(msgspec.Struct, forbid_unknown_fields=True):
    token_ids: list[int]
    sampling_params: Json
    model: str = ""
    request_id: str = ""
    session_id: str = ""
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def as_job(fields: Json, template: Job) -> tuple[Job, Body]:
    """Raises `ValueError` for a request that is no plain job."""
    body = msgspec.convert(_given(fields), Body)
    params = {name: value for name, value in _given(body.sampling_params).items() if name not in _OF_NO_CONSEQUENCE}
    n, start = params.pop("n", 1), params.pop("routed_experts_prompt_start", 0)
    sampling = msgspec.convert(params, Sampling, str_keys=True)
    if sampling.prompt_logprobs is not None or (body.stream and sampling.logprobs):
        raise ValueError("a job does not keep the ranks of a prompt's tokens, and does not stream the likeliest")
    if sampling.stop and body.sampling_params.get("detokenize") is False:
        raise ValueError("stop strings need detokenize")
    if n != 1 and sampling.temperature == 0:
        raise ValueError("n must be 1 when using greedy sampling")
    what: Json = {"n": n, "experts_start": start, "cache_salt": body.cache_salt, "stream": body.stream}
    return replace(template, prompt=body.token_ids, sampling=sampling, **what), body


def settings_beyond_a_job(params: Json) -> set[str]:
    return _given(params).keys() - {
        *Sampling.__struct_fields__,
        *_OF_NO_CONSEQUENCE,
        "n",
        "routed_experts_prompt_start",
    }


def settings_of_vllm(description: Json) -> set[str] | None:
    """The names that `sampling_params` takes by vLLM's OpenAPI document, or None if that does not say."""

    def properties(schema: Json) -> Json:
        name = schema.get("$ref", "").rpartition("/")[2]
        found: Json = (description["components"]["schemas"][name] if name else schema)["properties"]
        return found

    try:
        body = description["paths"][TOKEN_ROUTE]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return set(properties(properties(body)["sampling_params"]))
    except KeyError:
        return None


def dialect_of(request: Request, params: Json) -> Dialect:
    if request.scope["route"].path == SKYRL_ROUTE:
        return "skyrl"
    # verifiers shares vLLM's path and cannot read its experts. It comes through OpenAI's SDK, with these settings.
    has_its_settings = params.get("logprobs") == 1 and {"stop_token_ids", "skip_special_tokens"} <= params.keys()
    return "verifiers" if has_its_settings and "OpenAI/Python" in request.headers.get("user-agent", "") else "vllm"


def take_support(fields: Json, params: Json) -> bool | None:
    """Whether SkyRL wants the logprobs of each position's candidates too, or None if it wants no candidates."""
    wanted, with_logprobs = (checked(fields.pop(name, False), bool) for name in (_SUPPORT, _SUPPORT_LOGPROBS))
    if fields.get("stream"):
        raise VllmError(400, f"{SKYRL_ROUTE} does not stream; leave `stream` out")
    if with_logprobs and not wanted:
        raise VllmError(400, f"{_SUPPORT_LOGPROBS} requires {_SUPPORT}")
    if not wanted:
        return None
    if not isinstance(top_k := params.get("top_k"), int) or top_k <= 1:
        raise VllmError(400, f"{_SUPPORT} needs a top_k above 1")
    params["logprobs"] = top_k
    return with_logprobs
