"""The simulated engine, for fault tests, queue benchmarks and users' unit tests. It runs no model.

A step reveals one token of each running sample.
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollq_schemas.codec.images import files_in
from rollq_schemas.control import WAKE_TAGS, CallName, WakeTag, WeightVersion
from rollq_schemas.jobs import COUNT_ROUTE, Job
from rollq_schemas.results import Logprobs, Tokens
from rollq_schemas.runtime.tasks import Supervisor, in_background
from rollq_schemas.text import describe, redact
from rollq_schemas.weights.transfer import Connection, GroupBroken, Seat
from rollq_worker.engines.base import (
    CacheSize,
    EngineInfo,
    Exchange,
    Generation,
    HalfLoaded,
    Refused,
    Rejected,
    Rendered,
    Request,
    Routing,
    Shown,
    Tokenizer,
)
from rollq_worker.engines.sim import api, model
from rollq_worker.engines.sim.cache import BLOCK, BlockCache
from rollq_worker.engines.sim.generation import SimGeneration
from rollq_worker.settings import Settings, StartupError

_NO_WEIGHTS = -1
_CONTEXT = 131_072
_BYTES = Tokenizer(lambda ids: bytes(id % 256 for id in ids).decode(errors="replace"), lambda text: [*text.encode()])


class SimEngine:
    def __init__(self, settings: Settings) -> None:
        if settings.engine_args:
            raise StartupError(f"the simulated engine takes no engine flags, but got {settings.engine_args[0]}")
        routing = None
        if settings.sim_experts:
            layers, top_k, experts = map(int, settings.sim_experts.split("x"))
            routing = Routing(layers, top_k, experts, list(range(layers)))
        if 0 < settings.sim_cache_tokens < BLOCK:
            raise StartupError(f"--sim-cache-tokens must be at least one block of {BLOCK} tokens, or 0")
        cache_tokens = settings.sim_cache_tokens // BLOCK * BLOCK
        self._cache = BlockCache(cache_tokens) if cache_tokens else None
        self.info = EngineInfo(
            model=model_name(settings),
            slots=settings.slots or 64,
            vocab_size=151_936,
            context=min(_CONTEXT, cache_tokens or _CONTEXT),
            cache=CacheSize(cache_tokens, BLOCK) if cache_tokens else None,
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
        self._frozen = False
        self._trainer: Connection | None = None
        self._bucket_bytes: dict[int, int] = {}
        self._uncached = self._preempted = 0
        self._entering: list[SimGeneration] = []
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
        return self._cache.usage if self._cache else len(self._running) / self.info.slots

    def preempted_tokens(self) -> int:
        return self._preempted

    async def render(self, job: Job) -> Rendered:
        if isinstance(job.prompt, np.ndarray):
            return Rendered(np.asarray(job.prompt, np.int32), None, Shown(job.images or [], {}, []))
        shown = Shown([*files_in(job.prompt)], {}, [])
        return Rendered(api.tokens_of(job.prompt, job.chat_template_kwargs or {}), None, shown)

    async def text_of(self, tokens: Tokens) -> str:
        return _BYTES.decode(tokens.tolist())

    async def serve(self, exchange: Exchange) -> None:
        path, body = exchange.request.path, exchange.request.body
        if not isinstance(body, dict) or body.get("stream") or not (exchange.job.turn or path == COUNT_ROUTE):
            raise Rejected("unsupported", "this worker's engine answers no API requests but an episode's; use vLLM")
        try:
            rendered, sampling = api.prompt_of(path, body), exchange.sampling or api.sampling_of(body)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise Rejected("invalid_request", "every message needs a role, and every field its own type") from error
        if path == COUNT_ROUTE:
            exchange.respond(200, "application/json")
            exchange.write(msgspec.json.encode({"input_tokens": len(rendered)}))
            return
        exchange.note_shown(Shown([*files_in(body)], {}, []))
        prompt = await exchange.prompt_for(rendered, _BYTES)
        room = self.info.context - len(prompt)
        rollout = exchange.open_sample(0, prompt, sampling, constrained=False, has_extras=False).rollout
        tokens = rollout.token_count
        if rollout.finish_reason == "abort" and not exchange.is_aborted:
            request = Request(
                prompt=prompt,
                earlier=rollout.token_ids,
                sampling=sampling,
                max_tokens=min(room, sampling.max_tokens or room),
                seed=sampling.seed,
                text=True,
                experts_start=exchange.experts_start,
                priority=exchange.job.priority,
                cache_salt=exchange.cache_salt,
                adapter=exchange.adapter[1] if exchange.adapter else None,
            )
            exchange.record(0, generation := await self.start(request))
            rollout = await asyncio.shield(generation.outcome())
            tokens += rollout.token_count
        answer = api.answer(path, rollout, len(prompt), tokens) | {"id": exchange.job.id, "model": self.info.model}
        exchange.respond(200, "application/json")
        exchange.write(msgspec.json.encode(answer))

    async def answer_at_once(self, path: str, query: str, body: dict[str, Any] | None) -> tuple[int, str]:
        model_config = {"max_model_len": self.info.context, "logprobs_mode": self.info.logprobs_mode}
        answers = {
            "/version": {"version": "0+simulated"},
            "/server_info": {"vllm_config": {"model_config": model_config, "weight_transfer_config": None}},
            "/openapi.json": {"openapi": "3.1.0", "info": {"title": "rollq", "version": "0+simulated"}, "paths": {}},
        }
        if path not in answers:
            raise Refused(f"the simulated engine does not serve {path}; use vLLM")
        return 200, msgspec.json.encode(answers[path]).decode()

    async def start(self, request: Request) -> Generation:
        if request.sampling.structured_outputs or request.sampling.prompt_logprobs:
            raise Rejected(
                "unsupported", "the simulated engine has no grammars, and no top logprobs of a prompt; use vLLM"
            )
        generation = SimGeneration(self, request, next(self._order))
        heapq.heappush(self._waiting, (*_rank(generation), generation))
        self._work.set()
        return generation

    async def abort(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            assert isinstance(generation, SimGeneration)
            self._take_out(generation)
            generation.end()

    async def freeze(self, *, clear_cache: bool) -> None:
        self._frozen = True
        if clear_cache:
            self._uncached = sum(generation.context() for generation in self._running)
        if clear_cache and self._cache:
            self._cache.clear()

    async def thaw(self) -> None:
        self._frozen = False
        self._work.set()

    async def score(self, tokens: Tokens) -> Logprobs:
        return model.score(tokens, self.weights)

    def check_weights(self, folder: Path) -> None:
        """Any folder will do."""

    check_adapter = check_weights

    async def load_weights(self, folder: Path, update: WeightVersion) -> None:
        await asyncio.sleep(self._settings.sim_load_ms / 1000)
        self._adopt(update.version, await asyncio.to_thread(model.weights, update.version, folder))

    async def follow_trainer(self, name: CallName, info: Any, *, is_native: bool) -> object:
        if is_native:
            raise Refused("this worker's engine has no weight transfer of vLLM's; publish a checkpoint")
        if name == "join":
            self._trainer = await in_background(Connection, msgspec.convert(info, Seat))
        elif name == "update" and self._trainer:
            self._adopt(_NO_WEIGHTS)
            sizes = (tensor.nbytes for _, tensor in self._trainer.receive(**info["update_info"]))
            try:
                self._bucket_bytes[info["index"]] = await in_background(sum, sizes)
            except OSError as error:
                raise GroupBroken(describe(error)) from None
        elif name == "leave" and self._trainer:
            self._trainer.destroy()
        return [None] if name == "start" else None

    async def end_update(self, update: WeightVersion, failure: str | None) -> int:
        await self.follow_trainer("leave", None, is_native=False)
        sizes, self._bucket_bytes = self._bucket_bytes, {}
        if failure is not None:
            raise HalfLoaded(failure) if self.version == _NO_WEIGHTS else Refused(failure)
        self._adopt(update.version)
        return sum(sizes.values())

    async def add_adapter(self, folder: Path, update: WeightVersion) -> None:
        self.adapters[update.weights_id] = model.weights(update.version, folder)

    async def remove_adapter(self, weights_id: str) -> None:
        del self.adapters[weights_id]

    async def sleep(self, level: int) -> None:
        if self._running:
            raise Refused("the engine is not empty")
        self._asleep = set(WAKE_TAGS)
        if self._cache:
            self._cache.clear()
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
            generation = self._waiting[0][2]
            if not generation.result.done():
                if (uncached := self._allocate(generation)) is None:
                    break
                tokens += uncached
                generation.first_step = self.steps - generation.count()
                self._running.add(generation)
                self._expect(generation)
            heapq.heappop(self._waiting)
        return tokens

    def _allocate(self, generation: SimGeneration) -> int | None:
        """Returns the tokens to prefill, or None if the cache has no room."""
        if self._cache is None:
            return generation.context()
        salt = hash((generation.request.cache_salt, generation.request.adapter))
        generation.allocation = allocation = self._cache.allocate(generation.sequence(), salt)
        if allocation is None:
            return None
        uncached = generation.context() - allocation.cached_tokens
        if generation.engine_queue is None:
            generation.engine_queue, generation.cached_tokens = generation.age(), allocation.cached_tokens
            self._entering.append(generation)
        else:
            self._preempted += uncached
        return uncached

    def _grow(self, cache: BlockCache) -> None:
        """Where the cache has no room for another token, the least urgent sequence goes back to wait."""
        ranked = sorted(self._running, key=_rank)
        for generation in ranked:
            while generation.allocation and not cache.grow(generation.allocation, generation.context()):
                self._take_out(victim := ranked.pop())
                victim.preempt()
                heapq.heappush(self._waiting, (*_rank(victim), victim))

    def _take_out(self, generation: SimGeneration) -> None:
        self._running.discard(generation)
        if self._cache and generation.allocation:
            self._cache.free(generation.allocation, generation.sequence()[:-1])
            generation.allocation = None

    async def _step_forever(self) -> None:
        due, settings, prefill_ms = 0.0, self._settings, self._settings.sim_prefill_ms
        while True:
            while not self._can_step():
                self._work.clear()
                await self._work.wait()
                due = time.monotonic()
            rebuilding, self._uncached = self._uncached * prefill_ms, 0
            self._rebuilt_at = time.monotonic() + rebuilding / 1000
            if self._cache:
                self._grow(self._cache)
            entering = self._fill_slots() * prefill_ms
            step = (settings.sim_step_ms + settings.sim_sample_ms * len(self._running) + rebuilding + entering) / 1000
            # Late timers are made up for, but a long halt of the process is not.
            due = max(due, time.monotonic() - 0.05) + step
            await asyncio.sleep(due - time.monotonic() if step else 0)
            if self._can_step():
                can_skip = not step and self._endings and not self._cache
                self._advance(max(self._endings)[0] if can_skip else self.steps + 1)

    def _advance(self, to_step: int) -> None:
        self.steps = max(self.steps, to_step)
        while self._entering:
            generation = self._entering.pop()
            generation.first_token = generation.age()
        while self._endings and self._endings[0][0] <= self.steps:
            generation = heapq.heappop(self._endings)[2]
            # A sequence that was preempted ends later than was first expected.
            if generation in self._running and generation.count() == generation.length:
                self._take_out(generation)
                generation.end()


def _rank(generation: SimGeneration) -> tuple[int, int]:
    return generation.request.priority, generation.order


def model_name(settings: Settings) -> str:
    return ":".join(filter(None, ["simulated", redact(settings.model), settings.sim_experts]))
