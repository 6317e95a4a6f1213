"""`/generate`: a list of text prompts in one request, as maxent-grpo sends and reads it."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from rollq.gateway.errors import VllmError, from_result
from rollq.gateway.handling import unless_it_leaves
from rollq.gateway.queues import Queues
from rollq.gateway.requests import checked, receive
from rollq.gateway.running import versions_header, versions_in
from rollq_schemas.jobs import Sampling, new_id
from rollq_schemas.results import Rollout

_MOST_PROMPTS = 4096
_GUIDED = ("json", "regex")


class _Body(msgspec.Struct):
    """The other fields are sampling settings."""

    prompts: Annotated[list[str], msgspec.Meta(min_length=1, max_length=_MOST_PROMPTS)]
    n: int = 1
    best_of: int | None = None
    stream: bool = False
    client_tag: str | None = None
    request_id: str | None = None
    model: str | None = None
    priority: int = 0
    # Every answer has the sampled tokens' logprobs, which is what these ask for.
    return_logprobs: bool = False
    logprobs: Annotated[int, msgspec.Meta(le=1)] = 0
    prompt_logprobs: None = None


def _parse(fields: dict[str, Any]) -> tuple[_Body, Sampling]:
    nested = checked(fields.pop("sampling_params", None) or {}, dict[str, Any])
    given = {name: value for part in (nested, fields) for name, value in part.items() if value is not None}
    body = checked(given, _Body)
    if body.stream and body.n > 1:
        raise VllmError(400, "a stream's lines cannot tell a prompt's samples apart; set n to 1, or leave stream off")
    settings = {name: value for name, value in given.items() if name not in _Body.__struct_fields__}
    if guided := {name: settings.pop(f"guided_{name}") for name in _GUIDED if f"guided_{name}" in settings}:
        settings["structured_outputs"] = guided
    return body, checked(settings, Sampling)


def _output(rollout: Rollout) -> dict[str, Any]:
    return {
        "text": rollout.text,
        "token_ids": rollout.token_ids.tolist(),
        "logprob_sum": rollout.logprob_sum,
        "token_logprobs": rollout.logprobs.tolist(),
        "finish_reason": rollout.finish_reason,
    }


async def generate(queues: Queues, timeout: float, request: Request) -> Response:
    received = await receive(request, timeout)
    body, sampling = _parse(checked(received.body, dict[str, Any]))
    target = await unless_it_leaves(request, queues.choose(body.model))
    tag = request.headers.get("x-vllm-client-tag") or body.client_tag
    names = {
        "group_request_id": request.headers.get("x-vllm-group-request-id"),
        "request_id": request.headers.get("x-request-id") or body.request_id,
    }
    template = replace(received.job, sampling=sampling, n=body.n, best_of=body.best_of, adapter=target.adapter)
    template = replace(
        template, tag=tag or template.tag, meta=names, experts=False, priority=template.priority or body.priority
    )
    jobs = [replace(template, id=new_id(), prompt=text) for text in body.prompts]
    # One prompt that is refused refuses the request before anything runs, and a client that leaves cancels them all.
    results = await unless_it_leaves(request, target.served.client._run_privately(jobs, None))
    if failed := next((result for result in results if result.status != "done"), None):
        raise from_result(failed)
    headers = versions_header(versions_in(results))
    if body.stream:
        lines = [{"prompt_index": index} | _output(result.rollouts[0]) for index, result in enumerate(results)]
        return Response(msgspec.json.Encoder().encode_lines(lines), 200, headers, "application/x-ndjson")
    groups = [{"outputs": list(map(_output, result.rollouts)), "metadata": {"client_tag": tag}} for result in results]
    return Response(msgspec.json.encode({"results": groups}), 200, headers, "application/json")
