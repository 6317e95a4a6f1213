"""One request in the simulated engine."""

import asyncio
import random
import time
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from rollq_schemas.jobs import Scoring
from rollq_schemas.results import Experts, Logprobs, Rollout, Timing, Tokens, TopLogprobs
from rollq_schemas.runtime.tasks import off_loop
from rollq_worker.engines.base import Request, Routing
from rollq_worker.engines.sim import model
from rollq_worker.engines.sim.cache import Allocation

if TYPE_CHECKING:
    from rollq_worker.engines.sim.engine import SimEngine

_LENGTH_WITHOUT_LIMIT = 64
_NOTHING_PLANNED: tuple[Tokens, Logprobs] = np.empty(0, np.int32), np.empty(0, np.float32)


class SimGeneration:
    """It plans its whole output at once and reveals a token a step, so a step costs no work per sample."""

    def __init__(self, engine: "SimEngine", request: Request, order: int = 0) -> None:
        self.request, self.order = request, order
        self.allocation: Allocation | None = None
        self.cached_tokens = self._count_when_preempted = 0
        self.engine_queue: float | None = None
        self.first_token: float | None = None
        self.first_step: int | None = None
        self.result: asyncio.Future[Rollout] = asyncio.get_running_loop().create_future()
        self._engine = engine
        self._final_count: int | None = None
        self._began = time.monotonic()
        self._seed = random.getrandbits(60) if request.seed is None else request.seed
        if request.sampling.temperature == 0:
            self._seed = 0
        self._adapter = None if request.adapter is None else engine.adapters[request.adapter]
        self._streams: list[tuple[int, tuple[int, ...]]] = []
        self._tokens, self._logprobs = _NOTHING_PLANNED
        self._stop_reason: int | str | None
        self.plan()

    def plan(self) -> None:
        """Lay out the tokens still to come, under the engine's present weights."""
        request, sampling, done = self.request, self.request.sampling, self.count()
        key = model.stream(request.prompt, self._seed, self._engine.weights, self._adapter)
        self._streams = [stream for stream in self._streams if stream[0] < done] if done else []
        self._streams.append((done, key))
        if request.scoring is not None:
            # All of it takes one step, as a prefill does.
            positions, weights = request.scoring.positions(), key[2] + (key[3] << 20)
            self._tokens = request.prompt[positions]
            self._logprobs = model.score(request.prompt, weights)[positions - 1]
            self.length, self._stop_reason, self._stopped = 1, None, False
            return
        alphabet = model.PRINTABLE
        if sampling.allowed_token_ids or sampling.blocked_token_ids:
            allowed = sampling.allowed_token_ids or alphabet
            alphabet = np.setdiff1d(allowed, sampling.blocked_token_ids or []).astype(np.int32)
        end = request.max_tokens
        if sampling.max_tokens is None:
            end = min(end, max(_LENGTH_WITHOUT_LIMIT, sampling.min_tokens))
        tokens, logprobs = model.sample(key, len(request.earlier) + done, end, alphabet)
        self._tokens = np.concatenate([self._tokens[:done], tokens]) if done else tokens
        self._logprobs = np.concatenate([self._logprobs[:done], logprobs]) if done else logprobs
        self.length, self._stop_reason = self._first_stop()
        self._stopped = self._stop_reason is not None or end < request.max_tokens

    def count(self) -> int:
        if self._final_count is not None:
            return self._final_count
        if self.first_step is None:
            return self._count_when_preempted
        return min(self._engine.steps - self.first_step, self.length)

    def preempt(self) -> None:
        self._count_when_preempted, self.first_step = self.count(), None

    def age(self) -> float:
        return time.monotonic() - self._began

    def sequence(self) -> Tokens:
        return np.concatenate([self.request.prompt, self.request.earlier, self._tokens[: self.count()]])

    def context(self) -> int:
        """The tokens that a KV cache would hold for it."""
        return len(self.request.prompt) + len(self.request.earlier) + self.count()

    def peek(self, start: int) -> Rollout:
        end = min(self.count(), self.length - 1)
        return self._between(start, end)

    def _between(self, start: int, end: int) -> Rollout:
        tokens, logprobs, k = self._tokens[start:end], self._logprobs[start:end], self.request.sampling.logprobs
        return Rollout(
            token_ids=tokens, logprobs=logprobs, top_logprobs=model.likeliest(tokens, logprobs, k) if k else None
        )

    async def outcome(self) -> Rollout:
        rollout, routing, start = await self.result, self._engine.info.routing, self.request.experts_start
        if routing is None or start is None or not len(rollout.token_ids):
            return rollout
        size = (self.context() - start) * routing.layers * routing.top_k
        # One at a time, so that the worker's own work on earlier samples does not wait behind all of the engine's.
        async with self._engine.routing_turn:
            return replace(rollout, experts=await off_loop(size, self._experts, routing, start))

    def end(self) -> None:
        count = self._final_count = self.count()
        complete = count == self.length
        scored = self.request.sampling.prompt_logprobs is not None
        rollout = replace(
            self._scores(scoring) if (scoring := self.request.scoring) and complete else self._between(0, count),
            text=self._text(count) if self.request.text and complete else None,
            finish_reason="abort" if not complete else "stop" if self._stopped else "length",
            stop_reason=self._stop_reason if complete else None,
            timing=Timing(engine_queue=self.engine_queue, first_token=self.first_token, total=self.age()),
            cached_tokens=self.cached_tokens,
            prompt_logprobs=model.score(self.request.prompt, self._streams[0][1][2]) if scored else None,
        )
        if not self.result.done():
            self.result.set_result(rollout)

    def _scores(self, scoring: Scoring) -> Rollout:
        tokens, logprobs, top = self._tokens, self._logprobs, None
        if (ids := scoring.named_ids()) is not None:
            top = TopLogprobs(ids[:0], logprobs[:, None] - np.abs(ids - tokens[:, None]).astype(np.float32))
        elif scoring.top_k:
            top = model.likeliest(tokens, logprobs, scoring.top_k)
        return Rollout(token_ids=tokens, logprobs=logprobs, top_logprobs=top)

    def _bytes(self, count: int) -> bytes:
        return bytes(np.concatenate([self.request.earlier, self._tokens[:count]]).astype(np.uint8))

    def _first_stop(self) -> tuple[int, int | str | None]:
        sampling, offset = self.request.sampling, len(self.request.earlier)
        if not (sampling.stop_token_ids or sampling.stop):
            return len(self._tokens), None
        stops: list[tuple[int, int | str | None]] = []
        if sampling.stop_token_ids:
            hits = np.flatnonzero(np.isin(self._tokens, sampling.stop_token_ids))
            stops += [(int(at) + 1, int(self._tokens[at])) for at in hits[hits + offset >= sampling.min_tokens][:1]]
        for phrase in [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or ():
            size, earliest_end = len(phrase.encode()), max(sampling.min_tokens, offset) + 1
            at = self._bytes(len(self._tokens)).find(phrase.encode(), max(0, earliest_end - size))
            stops += [(at + size - offset, phrase)] if at >= 0 else []
        return min(stops, key=lambda stop: stop[0], default=(len(self._tokens), None))

    def _text(self, count: int) -> str:
        data, stop = self._bytes(count), self._stop_reason
        if stop is not None and not self.request.sampling.include_stop_str_in_output:
            data = data[: -len(stop.encode()) if isinstance(stop, str) else -1]
        return data.decode(errors="replace")

    def _experts(self, routing: Routing, row: int) -> Experts:
        # The pass that makes a token computes the row of the position before it.
        given, count = len(self.request.prompt) + len(self.request.earlier), self.count()
        pieces = [model.route_prompt(self._streams[0][1], routing, row, max(row, given - 1))]
        row, ends = max(row, given - 1), [*(at for at, _ in self._streams[1:]), count]
        for (_, key), end in zip(self._streams, ends, strict=True):
            last = max(row, given + min(end, count) - 1)
            pieces.append(model.route(key, routing, row, last))
            row = last
        return np.concatenate(pieces)
