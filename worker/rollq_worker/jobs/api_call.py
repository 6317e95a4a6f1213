"""An API request on its way through the engine: the response so far, and the rollouts behind it."""

import contextlib
import time

import msgspec
import numpy as np
from msgspec.structs import replace

from rollq_schemas.codec.checkpoints import encode_chunk
from rollq_schemas.codec.rollouts import size_of
from rollq_schemas.control import Publication
from rollq_schemas.jobs import Job, Sampling, is_streamed
from rollq_schemas.results import ApiResponse, Failure, Result, Timing, Tokens
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import printable
from rollq_worker.engines.base import ApiServer, Engine, EngineInfo, Generation, Rejected
from rollq_worker.engines.checks import check_experts, check_logprobs
from rollq_worker.engines.joining import Tokenizer
from rollq_worker.jobs.continuation import Continuation
from rollq_worker.jobs.sample import Sample, timed

_STREAM = "text/event-stream"
_STREAMED_ERROR = b'data: {"error"'


class ApiCall:
    """This is the `Exchange` that the engine writes to."""

    def __init__(self, job: Job, info: EngineInfo, continuation: Continuation | None) -> None:
        assert job.request is not None
        self.job, self.request = job, continuation.whole_request() if continuation else job.request
        self.sampling = job.sampling if job.turn and not job.turn.whole else None
        self.experts_start = 0
        self._continuation = continuation
        self._used: tuple[Sampling | None, bool] = None, False
        self.wants_experts = info.routing is not None and job.experts is not False
        self.cache_salt = ""
        self.adapter: tuple[str, str] | None = None
        self.samples: list[Sample] = []
        self.weights: list[Publication] = []
        self.steps = 0
        self._info = info
        self._stale_cache = False
        self._adapter: Publication | None = None
        self._prompts: list[Tokens] = []
        self._status, self._content_type = 0, ""
        self._body = bytearray()
        self._stored = 0
        self._began, self._timing = 0.0, Timing()

    @property
    def model(self) -> str:
        named = self.request.body.get("model") if isinstance(self.request.body, dict) else None
        return named if isinstance(named, str) else ""

    def begin(self, weights: Publication, adapter: Publication | None, adapter_name: str | None) -> None:
        self._began = time.monotonic()
        self.weights, self.cache_salt, self._adapter = [weights], weights.weights_id, adapter
        self.adapter = (adapter_name, adapter.weights_id) if adapter and adapter_name else None

    def switch(self, weights: Publication, *, stale_cache: bool) -> None:
        # A sample that is recorded later may have taken the old salt just now, so it is marked too.
        self.weights.append(weights)
        self.cache_salt, self._stale_cache = weights.weights_id, stale_cache

    async def prompt_for(self, rendered: Tokens, tokenizer: Tokenizer | None) -> Tokens:
        assert self._continuation is not None
        prompt = await off_loop(rendered.nbytes, self._continuation.joined, rendered, tokenizer)
        self.experts_start = self._continuation.first_new_row(prompt)
        return prompt

    def note_sampling(self, sampling: Sampling, *, constrained: bool) -> None:
        self._used = sampling, constrained

    def respond(self, status: int, content_type: str) -> None:
        self._status, self._content_type = status, content_type

    def write(self, data: bytes) -> None:
        self._body += data

    def record(self, prompt: Tokens, generation: Generation) -> None:
        self.samples.append(sample := Sample(len(self.samples)))
        sample.begin(generation, self.weights[-1], self._adapter, stale_cache=self._stale_cache)
        self._prompts.append(prompt)

    def note_progress(self) -> None:
        self.steps += 1

    def unstored_chunk(self) -> bytes | None:
        """Only a stream has checkpoints, and once it has one it cannot start again."""
        if not (is_streamed(self.job) and self._content_type.startswith(_STREAM)) or len(self._body) == self._stored:
            return None
        offset, self._stored = self._stored, len(self._body)
        return encode_chunk(offset, bytes(self._body[offset:]))

    def forget_stored(self) -> None:
        self._stored = 0

    async def answer(self, engine: Engine, waited: float) -> int:
        """Have the engine answer, then check and label the rollouts. Returns the work done, in tokens."""
        if not isinstance(engine, ApiServer):
            raise Rejected("unsupported", "this worker's engine answers no API requests; use vLLM")
        await engine.serve(self)
        self._timing = Timing(redis_queue=waited, total=time.monotonic() - self._began)
        if self._status >= 500 and self._status != 501:
            raise RuntimeError(f"vLLM answered {self._status}: {self._message()}")
        if self._failed():
            self.samples.clear()
            return 1
        for sample, prompt in zip(self.samples, self._prompts, strict=True):
            assert sample.generation is not None
            outcome = await sample.generation.outcome()
            if outcome.finish_reason == "abort":
                raise RuntimeError("the engine aborted a sample unasked")
            check_logprobs(outcome)
            if self.wants_experts and self._info.routing:
                rows = len(prompt) + len(outcome.token_ids) - 1 - self.experts_start
                await off_loop(size_of(outcome), check_experts, outcome.experts, rows, self._info.routing)
            own_prompt = None if np.array_equal(prompt, self._prompts[0]) else prompt
            sample.absorb(replace(timed(outcome, waited), prompt_ids=own_prompt), len(outcome.token_ids))
        return max(1, self.steps + sum(sample.count() for sample in self.samples))

    def complete(self, result: Result) -> Result:
        versions = [(weights.version, weights.weights_id) for weights in self.weights]
        failed = self._failed()
        code = {404: "not_found", 501: "unsupported"}.get(self._status, "invalid_request")
        return replace(
            result,
            status="failed" if failed else "done",
            error=Failure("engine_error" if self._status == 200 else code, self._message()) if failed else None,
            prompt_ids=self._prompts[0] if self._prompts else result.prompt_ids,
            experts_start=self.experts_start,
            sampling=self._used[0],
            constrained=self._used[1],
            adapter_version=self._adapter.version if self._adapter else None,
            adapter_weights_id=self._adapter.weights_id if self._adapter else None,
            response=ApiResponse(self._status, self._content_type, bytes(self._body), versions, self._timing),
        )

    def _failed(self) -> bool:
        return self._status != 200 or self._error_event() >= 0

    def _error_event(self) -> int:
        """A stream has sent its 200 before it meets an error. JSON escapes the newlines that mark an event."""
        return (b"\n" + self._body).find(b"\n" + _STREAMED_ERROR) if self._content_type.startswith(_STREAM) else -1

    def _message(self) -> str:
        at = self._error_event()
        text = bytes(self._body if at < 0 else self._body[at + len("data: ") :].partition(b"\n")[0])
        with contextlib.suppress(msgspec.DecodeError, KeyError, TypeError):
            return printable(str(msgspec.json.decode(text)["error"]["message"]))
        return printable(text.decode(errors="replace"))
