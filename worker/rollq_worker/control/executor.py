"""Moves one engine toward the control record, a step at a time, and says how far it has come."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from rollq_schemas.control import SLEEP_REFUSAL, WAKE_TAGS, Control, Publication, Sleep, WakeTag
from rollq_schemas.queue.leases import Terms
from rollq_schemas.status import WorkerState
from rollq_worker.control.adapters import Adapters
from rollq_worker.control.fetcher import RETRY_SECONDS, Fetcher
from rollq_worker.control.sources import LocalCopy, needs_download
from rollq_worker.control.view import Wanted
from rollq_worker.control.weights import Weights
from rollq_worker.engines.base import Engine, EngineDead, Refused
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.runner import Offer, Runner


class Follower:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        faults: Faults,
        wanted: Wanted,
        fetcher: Fetcher,
        first: tuple[Publication, LocalCopy],
        timeout: float,
        report: Callable[[], None],
    ) -> None:
        self.weights = Weights(engine, runner, wanted, fetcher, first)
        self.adapters = Adapters(engine, wanted, fetcher)
        self.state: WorkerState = "loading"
        self.epoch = -1
        self.stepping = asyncio.Lock()
        self._engine = engine
        self._runner = runner
        self._faults = faults
        self._wanted = wanted
        self._fetcher = fetcher
        self._timeout = timeout
        self._report = report
        self._asleep: set[WakeTag] = set()
        self._sleep_level = 0
        self._was_serving = False
        self._last_job: int | None = None

    @property
    def unfit(self) -> str | None:
        """Why the worker takes no jobs. It still follows the record, so that it frees its GPU and can come back."""
        return self._wanted.mismatch or self._faults.unfit

    async def run(self) -> None:
        while True:
            self._wanted.changed.clear()
            control, before = self._wanted.control, self._summary()
            async with self.stepping:
                self.state = await self._step(control)
            self.epoch = control.epoch
            if self._summary() != before or self.state != "serving":
                self._report()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS):
                    await self._wanted.changed.wait()

    def _summary(self) -> object:
        return (
            self.state,
            self.epoch,
            self.weights.held,
            set(self.adapters.loaded),
            dict(self._wanted.refused),
        )

    async def _step(self, control: Control) -> WorkerState:
        runner, weights, wanted = self._runner, self.weights, control.weights
        if self._wanted.halted or wanted is None:
            self._was_serving = False
            await runner.close()
            return "halted"
        pause = control.pause_of(self._wanted.worker)
        sleep = control.sleep_of(self._wanted.worker)
        adapter_ids = {adapter.weights_id for adapter in control.adapters.values()}
        self._fetcher.keep_only({wanted.weights_id, *adapter_ids, *self.adapters.loaded})

        due = not weights.has(wanted) and weights.is_ready(wanted)
        if pause or sleep or due or self.unfit or not (weights.has(wanted) or self._may_serve_meanwhile(wanted)):
            self._was_serving = False
            await runner.close()
        if self.unfit:
            await runner.discard()
        must_empty = sleep or (due and not (weights.held and weights.held.lineage == wanted.lineage))
        # Frozen jobs would never leave by themselves.
        if pause == "handback" or (sleep and sleep.mode == "handback") or (must_empty and pause == "freeze"):
            await runner.hand_back()
        if must_empty and runner.is_busy:
            await self._bounded("thawing", runner.thaw())
            return "draining"

        await self._follow_sleep(sleep)
        # Level 2 has just discarded the weights, or waking has just made room for them.
        may_switch = (due or not runner.is_busy) and "weights" not in self._asleep
        if may_switch and not weights.has(wanted) and weights.is_ready(wanted):
            await self._switch(wanted)
        if "kv_cache" in self._asleep and (sleep is None or "kv_cache" in sleep.awake):
            if "weights" not in self._asleep and self._weights_are_coming(wanted):
                return "fetching"
            await self._wake("kv_cache")
        if self._asleep:
            if weights.unproven and weights.unproven.probe is None:
                await weights.prove(is_awake=False)
            return "asleep"
        if weights.unproven:
            await self._bounded("the probe", weights.prove())
        if weights.held:
            await self._bounded("loading adapters", self.adapters.follow(runner.adapters_in_use()))
        await self._bounded("pausing", runner.freeze(clear_cache=False) if pause == "freeze" else runner.thaw())

        if wanted.weights_id in self._wanted.refused:
            return "needs_weights"
        if pause or sleep:
            return "draining" if runner.is_busy and pause != "freeze" else "paused"
        if weights.held:
            await self._bounded("the self-test", self._faults.test_again())
        if self.unfit:
            return "halted"
        if weights.has(wanted):
            self._was_serving, self._last_job = True, None
        if weights.held and self._was_serving and control is self._wanted.control:
            runner.open(self._offer(control, weights.held, wanted))
        return "serving" if weights.has(wanted) else "fetching"

    def _weights_are_coming(self, wanted: Publication) -> bool:
        """Loading needs spare memory, so the KV cache sleeps on while they are being fetched."""
        return not self.weights.has(wanted) and wanted.weights_id not in self._wanted.refused

    def _may_serve_meanwhile(self, wanted: Publication) -> bool:
        """During a download, a worker that was serving goes on with the jobs from before the update."""
        if self._last_job is None:
            self._last_job = wanted.last_job
        downloads = wanted.source is not None and needs_download(wanted.source)
        return self._was_serving and downloads and wanted.weights_id not in self._wanted.refused

    def _offer(self, control: Control, held: Publication, wanted: Publication) -> Offer:
        loaded = self.adapters.current()
        terms = Terms(
            epoch=control.epoch,
            version=held.version,
            without=sorted(control.adapters.keys() - loaded.keys()),
            last_job=self._last_job,
        )
        usable = {name: None if name in control.paused_adapters else loaded.get(name) for name in control.adapters}
        return Offer(terms, held, wanted.version, usable)

    async def _switch(self, wanted: Publication) -> None:
        self.state = "receiving" if self.weights.awaits_transfer(wanted) else "loading"
        self._report()
        await self._runner.close()
        if not self._asleep:
            await self._bounded("pausing", self._runner.freeze(clear_cache=True))
        await self.weights.switch(wanted, self._timeout)

    async def _follow_sleep(self, sleep: Sleep | None) -> None:
        """Everything but waking the KV cache, which waits so that the weights have room to load."""
        wanted_asleep = WAKE_TAGS - sleep.awake if sleep else frozenset()
        deeper = sleep is not None and bool(wanted_asleep) and sleep.level > self._sleep_level
        if sleep and (deeper or wanted_asleep - self._asleep) and SLEEP_REFUSAL not in self._wanted.refused:
            for tag in sorted(self._asleep, reverse=True):
                await self._wake(tag)
            try:
                await self._bounded("going to sleep", self._engine.sleep(sleep.level))
            except Refused as error:
                self._wanted.refuse(SLEEP_REFUSAL, error, final=True)
                return
            self._asleep, self._sleep_level = set(WAKE_TAGS), sleep.level
            if sleep.level == 2:
                self.weights.lose()
        if "weights" in self._asleep - wanted_asleep:
            await self._wake("weights")

    async def _wake(self, tag: WakeTag) -> None:
        await self._bounded("waking", self._engine.wake(tag))
        self._asleep.discard(tag)
        if not self._asleep:
            self._sleep_level = 0
            await self._bounded("waking", self._runner.thaw())

    async def _bounded(self, what: str, action: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await action
        except TimeoutError:
            raise EngineDead(f"{what} took longer than --load-timeout ({self._timeout:g} s)") from None
