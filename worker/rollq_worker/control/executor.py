"""Takes the step that the planner chooses, looks at the engine again, and repeats until it has a state to report."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from rollq_schemas.control import SLEEP_REFUSAL, WAKE_TAGS, ControlRecord, Sleep, WakeTag, WeightVersion
from rollq_schemas.queue.control import Control
from rollq_schemas.queue.leases import ClaimFilter
from rollq_schemas.runtime.tasks import Supervisor, wait_for_event
from rollq_schemas.status import WorkerState
from rollq_worker.control.adapters import Adapters
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.named_adapters import NamedAdapters
from rollq_worker.control.planner import Actual, Step, Wanted, plan
from rollq_worker.control.sources import LocalCopy
from rollq_worker.control.view import ControlView
from rollq_worker.control.weights import BaseWeights
from rollq_worker.engines.base import Engine, EngineDead, Refused
from rollq_worker.jobs.faults import Faults
from rollq_worker.jobs.held_job import ServingConfig
from rollq_worker.jobs.runner import Runner
from rollq_worker.settings import Settings

# An unhealthy engine is tested again as time passes, so the worker plans this often even if nothing has changed.
_PLAN_SECONDS = 5.0


class Executor:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        faults: Faults,
        view: ControlView,
        fetcher: Fetcher,
        first: tuple[WeightVersion, LocalCopy],
        control: Control,
        settings: Settings,
        tasks: Supervisor,
        report: Callable[[], None],
    ) -> None:
        self.weights = BaseWeights(engine, runner, view, fetcher, first, control)
        self.adapters = Adapters(engine, view, fetcher, runner.adapters_in_use)
        self._named = NamedAdapters(settings, engine, view, self.adapters, tasks, self._pass_over_loading_adapters)
        runner.find_adapter = self._named.attach
        self._lacking: set[str] = set()
        """The published adapters that were not loaded when the worker last opened."""
        self.state: WorkerState = "loading"
        self.epoch = -1
        self.stepping = asyncio.Lock()
        self._engine, self._runner, self._faults, self._view = engine, runner, faults, view
        self._fetcher, self._timeout, self._report = fetcher, settings.load_timeout, report
        self._asleep: frozenset[WakeTag] = frozenset()
        self._sleep_level = 0
        self._is_open = False
        self._last_job: int | None = None
        self._pin = ""
        """The pin whose jobs it holds."""

    @property
    def unhealthy(self) -> str | None:
        """Why the worker takes no jobs. It still follows the record, so that it frees its GPU and can come back."""
        return self._view.mismatch or self._faults.unhealthy

    async def run(self) -> None:
        while True:
            self._view.changed.clear()
            control, before = self._view.control, self._summary()
            async with self.stepping:
                self.state = await self._follow(control)
            self.epoch = control.epoch
            if self._summary() != before or self.state != "serving":
                self._report()
            await wait_for_event(self._view.changed, _PLAN_SECONDS)

    def _summary(self) -> object:
        return self.state, self.epoch, self.weights.held, set(self.adapters.loaded), dict(self._view.refused)

    async def _follow(self, control: ControlRecord) -> WorkerState:
        worker, taken = self._view.worker, frozenset[Step]()
        target = None if self._view.blocked_reason else control.weights
        wanted = Wanted(target is None, control.pause_of(worker), control.sleep_of(worker))
        if target is not None:
            # This is not done when a record arrives, because the steps under way still need their refusals.
            self._view.forget_old_refusals()
            adapter_ids = (adapter.weights_id for adapter in control.adapters.values())
            self._fetcher.keep_only({target.weights_id, *adapter_ids, *self.adapters.loaded})
        if control.pin != self._pin:
            # No job may meet the weights of another pin, or of none, even where those share its lineage.
            for eviction in (Step.CLOSE, Step.REQUEUE):
                await self._within(self._timeout, eviction, self._take(eviction, control))
            self._pin = control.pin
        while isinstance(step := plan(wanted, self._observe(target, taken)), Step):
            # A direct transfer has a deadline of its own, which may be later than --load-timeout.
            await self._within(None if step is Step.SWITCH else self._timeout, step, self._take(step, control))
            taken |= {step}
        return step

    def _observe(self, target: WeightVersion | None, taken: frozenset[Step]) -> Actual:
        runner, held = self._runner, self.weights.held
        return Actual(
            wanted_weights="refused" if target is None else self.weights.progress(target),
            weights=self.weights.state,
            same_lineage=held is not None and target is not None and held.lineage == target.lineage,
            admission="open" if self._is_open else "closed" if runner.is_closed else "closing",
            busy=bool(runner.slots.jobs),
            frozen=runner.frozen,
            unhealthy=self.unhealthy is not None,
            asleep=self._asleep,
            sleep_level=self._sleep_level,
            sleep_refused=SLEEP_REFUSAL in self._view.refused,
            taken=taken,
        )

    async def _take(self, step: Step, control: ControlRecord) -> None:
        runner, target, sleep = self._runner, control.weights, control.sleep_of(self._view.worker)
        match step:
            case Step.CLOSE:
                self._is_open = False
                await runner.close()
            case Step.DISCARD:
                await runner.discard()
            case Step.REQUEUE:
                await runner.requeue(runner.slots.in_engine())
            case Step.FREEZE:
                await runner.freeze(clear_cache=False)
            case Step.THAW:
                await runner.thaw()
            case Step.SLEEP if sleep:
                await self._sleep(sleep)
            case Step.WAKE_WEIGHTS | Step.WAKE_KV_CACHE:
                await self._wake("weights" if step is Step.WAKE_WEIGHTS else "kv_cache")
            case Step.SWITCH if target:
                await self._switch(target)
            case Step.PROVE:
                await self.weights.prove()
            case Step.TRUST:
                self.weights.trust()
            case Step.UPDATE_ADAPTERS:
                await self.adapters.follow()
            case Step.RETEST:
                await self._faults.test_again()
            case Step.OPEN if target and self.weights.held:
                self._open(control, self.weights.held, target)
            case _:
                raise RuntimeError(f"{step.value} was planned, but cannot be done")

    def _open(self, control: ControlRecord, held: WeightVersion, target: WeightVersion) -> None:
        self._is_open = True
        # Behind the wanted weights, the worker takes only the jobs from before the first update that it lacks.
        if held.weights_id == target.weights_id:
            self._last_job = None
        elif self._last_job is None:
            # It may never have seen that update, if several came while it loaded.
            self._last_job = (target if target.follows == held.weights_id else held).last_job
        if control is self._view.control:
            loaded = self.adapters.current()
            self._lacking = control.adapters.keys() - loaded.keys()
            usable = {name: None if name in control.paused_adapters else loaded.get(name) for name in control.adapters}
            without = sorted(self._lacking | self._named.loading)
            allowed = ClaimFilter(control.epoch, held.version, without, self._last_job, control.pin)
            self._runner.open(ServingConfig(allowed, held, target, usable))

    def _pass_over_loading_adapters(self) -> None:
        """This cannot wait for the next step, because the step under way may be a long load."""
        if (config := self._runner.config) is not None:
            allowed = replace(config.claim_filter, without=sorted(self._lacking | self._named.loading))
            self._runner.open(config._replace(claim_filter=allowed))

    async def _switch(self, target: WeightVersion) -> None:
        self.state = "receiving" if self.weights.awaits_transfer(target) else "loading"
        self._report()
        began, keep_cache = time.monotonic(), self.weights.may_keep_cache(target)
        if not self._asleep:
            await self._within(self._timeout, Step.FREEZE, self._runner.freeze(clear_cache=not keep_cache))
        await self.weights.switch(target, self._timeout, began=began, keep_cache=keep_cache)

    async def _sleep(self, sleep: Sleep) -> None:
        try:
            await self._engine.sleep(sleep.level)
        except Refused as error:
            self._view.refuse(SLEEP_REFUSAL, error, final=True)
            return
        self._asleep, self._sleep_level = WAKE_TAGS, sleep.level
        if sleep.level == 2:
            self.weights.lose()

    async def _wake(self, tag: WakeTag) -> None:
        await self._engine.wake(tag)
        self._asleep -= {tag}
        if not self._asleep:
            self._sleep_level = 0
            await self._runner.thaw()

    async def _within(self, seconds: float | None, step: Step, action: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(seconds):
                await action
        except TimeoutError:
            raise EngineDead(f"{step.value} took longer than --load-timeout ({self._timeout:g} s)") from None
