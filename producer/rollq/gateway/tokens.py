"""Tokens in and tokens out: vLLM's token route, and SkyRL's form of it.

A request becomes an ordinary job. One that a job cannot express, or that is wrong, goes to vLLM's own serving code.
"""

import functools
import logging

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from rollq.gateway.errors import VllmError, from_result, no_such_model
from rollq.gateway.forwarding import Forwarding, as_written, id_header
from rollq.gateway.handling import unless_it_leaves
from rollq.gateway.queues import Queues, Served, Target
from rollq.gateway.requests import Received, receive
from rollq.gateway.running import EventStream, Runs, versions_header, versions_in
from rollq.gateway.token_answers import Asked, completed, events, whole
from rollq.gateway.token_choices import Dialect, Json
from rollq.gateway.token_requests import as_job, dialect_of, settings_beyond_a_job, settings_of_vllm, take_support
from rollq_schemas.codec.rollouts import size_of
from rollq_schemas.errors import InvalidJob, JobConflict
from rollq_schemas.jobs import Job, new_id
from rollq_schemas.results import Delta, Result
from rollq_schemas.routes import TOKEN_ROUTE
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import listing, printable

log = logging.getLogger("rollq")

_REQUESTS_FAULTS = ("context_length", "vocabulary", "invalid_job", "unsupported")
_BYTES_PER_ENTRY = 100
_KEPT_WARNINGS = 256


@functools.lru_cache(_KEPT_WARNINGS)
def _warn_once(problem: str) -> None:
    log.warning("vLLM's own code answered a token request, and it ignores unknown fields: %s", printable(problem))


class TokenRoutes:
    def __init__(self, queues: Queues, runs: Runs, forwarding: Forwarding, timeout: float) -> None:
        self._queues, self._runs, self._forwarding, self._timeout = queues, runs, forwarding, timeout

    async def handle(self, request: Request) -> Response:
        received = await receive(request, self._timeout)
        if not isinstance(fields := received.body, dict):
            raise VllmError(400, "the body must be JSON")
        params = fields["sampling_params"] if isinstance(fields.get("sampling_params"), dict) else {}
        dialect = dialect_of(request, params)
        support = take_support(fields, params) if dialect == "skyrl" else None
        target = await unless_it_leaves(request, self._queues.choose(received.model))
        try:
            if received.headers:
                raise ValueError("a job cannot choose its data-parallel rank")
            job, body = await off_loop(received.size, as_job, fields, replace(received.job, adapter=target.adapter))
        except ValueError as error:
            await unless_it_leaves(request, self._refuse_unknown_settings(target.served, params))
            return await self._by_vllm(request, received, target, str(error), dialect, support)
        await target.served.look()
        id = f"generate-tokens-{body.request_id or job.id}"
        model = target.model or next(iter(target.served.names), None)
        asked = Asked(body, id, model, params.get("logprobs") is not None, dialect)
        try:
            return await self._as_a_job(request, received, target.served, job, asked, support)
        except JobConflict:
            raise
        except InvalidJob as error:
            return await self._by_vllm(request, received, target, str(error), dialect, support)

    async def _refuse_unknown_settings(self, served: Served, params: Json) -> None:
        """vLLM would drop them without a word, and sample in another way than the trainer believes."""
        if not (unusual := settings_beyond_a_job(params)):
            return
        known = settings_of_vllm(await served.vllms_description(self._timeout))
        if known is not None and (unknown := sorted(unusual - known)):
            names = printable(listing(unknown))
            raise VllmError(400, f"the workers' vLLM has no sampling setting {names}; correct that or leave it out")

    async def _as_a_job(
        self, request: Request, received: Received, served: Served, job: Job, asked: Asked, support: bool | None
    ) -> Response:
        items = self._runs.run(served.client, job, received.size, received.wished_id)
        if isinstance(item := await unless_it_leaves(request, anext(items)), Delta):
            return EventStream(events(item, items, served, asked), {} if received.wished_id else id_header(job.id))
        await items.aclose()
        if item.error is not None:
            if item.error.code in _REQUESTS_FAULTS:
                raise InvalidJob(item.error.message)
            raise no_such_model(job.adapter or "") if item.error.code == "unknown_adapter" else from_result(item)
        size = sum(size_of(rollout) + _BYTES_PER_ENTRY * rollout.token_count for rollout in item.rollouts)
        body = await off_loop(size, whole, item, asked, await served.labels_for(item), support)
        versions = versions_in([item])
        return Response(
            body, 200, id_header(item.id) | versions_header(versions, item.adapter_version), "application/json"
        )

    async def _by_vllm(
        self, request: Request, received: Received, target: Target, problem: str, dialect: Dialect, support: bool | None
    ) -> Response:
        assert isinstance(received.body, dict)
        if "x-request-id" in request.headers:
            fields = received.body | {"request_id": received.job.id}
            received = received._replace(body=fields, wished_id=received.job.id)
        # A job that a worker has refused keeps its id.
        received = received._replace(job=replace(received.job, id=new_id()))
        result = await self._forwarding.forward(request, TOKEN_ROUTE, received, target)
        if not isinstance(result, Result):
            return result
        if result.response is None and result.error and result.error.code == "unsupported":
            raise VllmError(400, problem)
        if result.response is None or result.status != "done":
            return as_written(result)
        _warn_once(problem)
        labels, size = await target.served.labels_for(result), len(result.response.body)
        return as_written(result, await off_loop(size, completed, result, dialect, labels, support))
