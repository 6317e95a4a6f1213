"""The simulated engine, for fault tests, queue benchmarks and users' unit tests. It runs no model."""

import asyncio
import heapq
import itertools
import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollq_schemas.control import WAKE_TAGS, Publication, WakeTag
from rollq_schemas.jobs import Job
from rollq_schemas.results import Experts, Logprobs, Rollout, Timing, Tokens
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_worker.engines.base import EngineInfo, Exchange, Generation, Refused, Rejected, Rendered, Request, Routing
from rollq_worker.engines.sim import chat, model
from rollq_worker.settings import Settings, StartupError

_LENGTH_WITHOUT_LIMIT = 64
_NO_WEIGHTS = -1
_NOTHING_PLANNED: tuple[Tokens, Logprobs] = np.empty(0, np.int32), np.empty(0, np.float32)


class SimGeneration:
    """It plans its whole output at once and reveals a token a step, so a step costs no work per sample."""

    def __init__(self, engine: "SimEngine", request: Request) -> None:
        self.request = request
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
        self.plan()

    def plan(self) -> None:
        """Lay out the tokens still to come, under the engine's present weights."""
        request, sampling, done = self.request, self.request.sampling, self.count()
        key = model.stream(request.prompt, self._seed, self._engine.weights, self._adapter)
        self._streams = [stream for stream in self._streams if stream[0] < done] if done else []
        self._streams.append((done, key))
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
        return 0 if self.first_step is None else min(self._engine.steps - self.first_step, self.length)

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
            self._between(0, count),
            text=self._text(count) if self.request.text and complete else None,
            finish_reason="abort" if not complete else "stop" if self._stopped else "length",
            stop_reason=self._stop_reason if complete else None,
            timing=Timing(total=time.monotonic() - self._began),
            prompt_logprobs=model.score(self.request.prompt, self._streams[0][1][2]) if scored else None,
        )
        if not self.result.done():
            self.result.set_result(rollout)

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


class SimEngine:
    def __init__(self, settings: Settings) -> None:
        if settings.engine_args:
            raise StartupError(f"the simulated engine takes no engine flags, but got {settings.engine_args[0]}")
        routing = None
        if settings.sim_experts:
            layers, top_k, experts = map(int, settings.sim_experts.split("x"))
            routing = Routing(layers, top_k, experts, list(range(layers)))
        self.info = EngineInfo(
            model=model_name(settings),
            slots=settings.slots or 64,
            vocab_size=151_936,
            context=131_072,
            logprobs_mode="simulated",
            full_precision=True,
            fingerprint="simulated",
            model_names=[model_name(settings)],
            routing=routing,
            no_experts=None if routing else "the simulated model is dense without --sim-experts",
        )
        self.version = self.weights = self.steps = 0
        self.adapters: dict[str, int] = {}
        self._settings = settings
        self._frozen = self._called_off = False
        self._uncached = 0
        self._rebuilt_at = 0.0
        self._asleep: set[WakeTag] = set()
        self._order = itertools.count()
        self._waiting: list[tuple[int, int, SimGeneration]] = []
        self._running: set[SimGeneration] = set()
        self._endings: list[tuple[int, int, SimGeneration]] = []
        self._work = asyncio.Event()
        self.routing_turn = asyncio.Lock()
        # If the loop fails, the watchdog learns of it from `failure`.
        self._stepper = Supervisor(on_failure=lambda _: None).spawn(self._step_forever())

    @property
    def generating(self) -> int:
        """Slots that are making tokens at this moment. None do while a cleared cache is built again."""
        return 0 if self._frozen or time.monotonic() < self._rebuilt_at else len(self._running)

    def failure(self) -> str | None:
        return "its step loop has ended" if self._stepper.done() else None

    def kv_usage(self) -> float | None:
        return len(self._running) / self.info.slots

    async def render(self, job: Job) -> Rendered:
        return Rendered(chat.tokens_of(job.prompt))

    async def serve(self, exchange: Exchange) -> None:
        await chat.answer(self, exchange)

    async def answer_at_once(self, path: str, query: str, body: dict[str, Any] | None) -> tuple[int, str]:
        model_config = {"max_model_len": self.info.context, "logprobs_mode": self.info.logprobs_mode}
        answers = {
            "/version": {"version": "0+simulated"},
            "/server_info": {"vllm_config": {"model_config": model_config, "weight_transfer_config": None}},
            "/openapi.json": {"openapi": "3.1.0", "info": {"title": "rollq", "version": "0+simulated"}, "paths": {}},
        }
        if path not in answers:
            raise Refused(f"the simulated engine does not serve {path}; use vLLM")
        return 200, json.dumps(answers[path])

    async def start(self, request: Request) -> Generation:
        if request.sampling.structured_outputs or request.sampling.prompt_logprobs:
            raise Rejected(
                "unsupported", "the simulated engine has no grammars, and no top logprobs of a prompt; use vLLM"
            )
        generation = SimGeneration(self, request)
        heapq.heappush(self._waiting, (request.priority, next(self._order), generation))
        self._work.set()
        return generation

    async def abort(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            assert isinstance(generation, SimGeneration)
            self._running.discard(generation)
            generation.end()

    async def freeze(self, *, clear_cache: bool) -> None:
        self._frozen = True
        if clear_cache:
            self._uncached = sum(generation.context() for generation in self._running)

    async def thaw(self) -> None:
        self._frozen = False
        self._work.set()

    async def score(self, tokens: Tokens) -> Logprobs:
        return model.score(tokens, self.weights)

    def check_weights(self, folder: Path) -> None:
        """Any folder will do."""

    check_adapter = check_weights

    async def load_weights(self, folder: Path, publication: Publication) -> None:
        await asyncio.sleep(self._settings.sim_load_ms / 1000)
        self._adopt(publication.version, await asyncio.to_thread(model.weights, publication.version, folder))

    async def receive_weights(self, publication: Publication, worker: str) -> int:
        self._adopt(_NO_WEIGHTS)
        self._called_off = False
        size = await asyncio.to_thread(_drain_transfer, publication, worker, lambda: self._called_off)
        self._adopt(publication.version)
        return size

    def call_off_transfer(self) -> None:
        self._called_off = True

    async def add_adapter(self, folder: Path, publication: Publication) -> None:
        self.adapters[publication.weights_id] = model.weights(publication.version, folder)

    async def remove_adapter(self, weights_id: str) -> None:
        del self.adapters[weights_id]

    async def sleep(self, level: int) -> None:
        if self._running:
            raise Refused("the engine is not empty")
        self._asleep = set(WAKE_TAGS)
        if level == 2:
            self._adopt(_NO_WEIGHTS)

    async def wake(self, tag: WakeTag) -> None:
        self._asleep.discard(tag)
        if not self._asleep:
            await self.thaw()

    async def close(self) -> None:
        self._stepper.cancel()
        await asyncio.wait([self._stepper])

    def _adopt(self, version: int, weights: int | None = None) -> None:
        self.version, self.weights, self._endings = version, weights or version, []
        for generation in [*self._running, *(item[2] for item in self._waiting if not item[2].result.done())]:
            generation.plan()
        for generation in self._running:
            self._expect(generation)

    def _expect(self, generation: SimGeneration) -> None:
        assert generation.first_step is not None
        heapq.heappush(self._endings, (generation.first_step + generation.length, next(self._order), generation))

    def _can_step(self) -> bool:
        return not self._frozen and not self._asleep and bool(self._running or self._waiting)

    def _fill_slots(self) -> int:
        """Returns the tokens to prefill."""
        tokens = 0
        while self._waiting and len(self._running) < self.info.slots:
            generation = heapq.heappop(self._waiting)[2]
            if not generation.result.done():
                tokens += generation.context()
                generation.first_step = self.steps
                self._running.add(generation)
                self._expect(generation)
        return tokens

    async def _step_forever(self) -> None:
        due, settings, prefill_ms = 0.0, self._settings, self._settings.sim_prefill_ms
        while True:
            while not self._can_step():
                self._work.clear()
                await self._work.wait()
                due = time.monotonic()
            rebuilding, self._uncached = self._uncached * prefill_ms, 0
            self._rebuilt_at = time.monotonic() + rebuilding / 1000
            entering = self._fill_slots() * prefill_ms
            step = (settings.sim_step_ms + settings.sim_sample_ms * len(self._running) + rebuilding + entering) / 1000
            # Late timers are made up for, but a long halt of the process is not.
            due = max(due, time.monotonic() - 0.05) + step
            await asyncio.sleep(due - time.monotonic() if step else 0)
            if self._can_step():
                self._advance(self.steps + 1 if step or not self._endings else max(self._endings)[0])

    def _advance(self, to_step: int) -> None:
        self.steps = max(self.steps, to_step)
        while self._endings and self._endings[0][0] <= self.steps:
            generation = heapq.heappop(self._endings)[2]
            if generation in self._running:
                self._running.remove(generation)
                generation.end()


def model_name(settings: Settings) -> str:
    return ":".join(filter(None, ["simulated", settings.model, settings.sim_experts]))


def _drain_transfer(publication: Publication, worker: str, is_called_off: Callable[[], bool]) -> int:
    import torch

    from rollq_schemas.weights.transfer import Receiver

    assert publication.transfer is not None
    receiver = Receiver(publication.transfer, publication.weights_id, worker, 0, 1, torch.device("cpu"), is_called_off)
    try:
        receiver.greet()
        for _ in receiver.tensors():
            pass
    finally:
        receiver.close(None)
    return receiver.bytes
