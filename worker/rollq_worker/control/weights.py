"""Which base weights the engine holds, and changing them without mislabelling a token.

New base weights are loaded into a frozen engine, from fetched files or from a direct transfer. They are then unproven
until they pass their probe, or a self-test if they have none. No token that they make leaves the worker before that.
"""

import asyncio
import logging
import time
from typing import Literal

import numpy as np

from rollq_schemas.control import Probe, WeightVersion, probe_tolerance, sequence_of
from rollq_schemas.queue.control import Control
from rollq_worker.control.fetcher import Arrival, Base, Fetcher
from rollq_worker.control.sources import LocalCopy, needs_download
from rollq_worker.control.staging import key_of
from rollq_worker.control.transfers import TransferMember
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, HalfLoaded, InPlace, Refused
from rollq_worker.engines.checks import self_test
from rollq_worker.jobs.runner import Runner

log = logging.getLogger("rollq")


class BaseWeights:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        view: ControlView,
        fetcher: Fetcher,
        first: tuple[WeightVersion, LocalCopy],
        control: Control,
    ) -> None:
        self._control = control
        self.held: WeightVersion | None = first[0]
        """This is None while the engine's weights are gone, half loaded or unproven."""
        self.unproven: WeightVersion | None = None
        """Weights that are loaded, but whose probe or self-test has yet to run."""
        self._engine, self._runner, self._view, self._fetcher, self._first = engine, runner, view, fetcher, first
        self.attempt: WeightVersion | None = None
        """Weights that are being loaded or proven."""
        self._attempt_is_direct = False
        self._base: Base | None = None
        """It is set while the engine has weights from published files, which deltas can follow."""
        self._asked: tuple[str, float] = ("", 0.0)
        """The wanted weights, and since when."""
        self._arrival: tuple[Arrival, float] | None = None
        """How the unproven weights came, and when their load began."""
        # This engine has started with these weights, whatever became of the one before.
        view.refused.pop(first[0].weights_id, None)
        view.given_up.discard(first[0].weights_id)

    @property
    def state(self) -> Literal["none", "needs_probe", "untested", "proven"]:
        if self.unproven is not None:
            return "untested" if self.unproven.probe is None else "needs_probe"
        return "none" if self.held is None else "proven"

    def progress(self, weights: WeightVersion) -> Literal["loaded", "ready", "downloading", "checking", "refused"]:
        """How far these weights have come. Asking starts their download, if one is needed."""
        if (present := self.held or self.unproven) is not None and present.weights_id == weights.weights_id:
            return "loaded"
        if self._asked[0] != weights.weights_id:
            self._asked = weights.weights_id, time.monotonic()
        if self._is_ready(weights):
            return "ready"
        if weights.weights_id in self._view.refused or not weights.has_files:
            return "refused"
        if self.held is not None and weights.undoes(self.held.version, self.held.weights_id):
            return "checking"  # No job may start meanwhile, because its tokens would be stale at once.
        # A checksum takes a reading of every byte, so that counts as a download.
        is_slow = weights.source is None or weights.checksum is not None or needs_download(weights.source)
        return "downloading" if is_slow else "checking"

    def may_keep_cache(self, weights: WeightVersion) -> bool:
        """Weights that come back would meet the cache that later ones have filled under their salt."""
        is_newer = self.held is not None and sequence_of(self.held.weights_id) < sequence_of(weights.weights_id)
        return weights.keep_cache and is_newer

    def lose(self) -> None:
        self.held = self.unproven = self.attempt = self._base = None

    def blame_for_death(self, reason: str) -> None:
        """Weights under which the engine died are not tried again, or they would kill every next one."""
        if self.attempt is not None:
            self._refuse(self.attempt, EngineDead(reason), self._attempt_is_direct)

    def awaits_transfer(self, weights: WeightVersion) -> bool:
        is_member = weights.transfer is not None and self._view.worker in weights.transfer.members
        return is_member and weights.weights_id not in self._view.tried_transfers

    def _is_ready(self, weights: WeightVersion) -> bool:
        id = weights.weights_id
        if id in self._view.given_up:
            return False
        if self.awaits_transfer(weights) or id == self._first[0].weights_id:
            return True
        if not weights.has_files:
            if id not in self._view.refused:
                reason = f"version {weights.version} was sent directly and has no checkpoint; send it again"
                self._view.refuse(id, Refused(reason), final=True)
            return False
        return self._fetcher.get(weights, self._engine.check_weights, self._base) is not None

    async def switch(self, weights: WeightVersion, timeout: float, *, began: float, keep_cache: bool) -> None:
        """The engine has been frozen since `began`, or is asleep. Running jobs go on if this succeeds."""
        id, direct = weights.weights_id, self.awaits_transfer(weights)
        before, base, runner = self.held, self._base, self._runner
        jobs = runner.slots.in_engine()
        await runner.requeue([held for held in jobs if not held.can_switch_to(weights, keep_cache=keep_cache)])
        if weights.probe is not None:
            # If the probe fails, the jobs lose all that they have not stored.
            runner.checkpoint(runner.slots.in_engine())
        self.lose()
        self.attempt, self._attempt_is_direct = weights, direct
        try:
            if direct:
                received = await TransferMember(self._engine, self._control, self._view, weights).receive()
                arrival: Arrival | None = Arrival(received, self._asked[1], self._asked[1])
            else:
                async with asyncio.timeout(timeout):
                    arrival = await self._load(weights, base)
        except TimeoutError:
            raise EngineDead("loading the weights timed out") from None
        except EngineDead:
            raise
        except Exception as error:
            self.attempt = None
            if isinstance(error, HalfLoaded) and id == self._first[0].weights_id:
                # A new engine starts with these very weights, so a restart is the way to get them back.
                raise EngineDead(f"the starting weights did not load again: {error}") from error
            self._refuse(weights, error, direct)
            if isinstance(error, Refused):
                self.held, self._base = before, base
            if self.held is None:
                await runner.requeue(runner.slots.in_engine())
        else:
            runner.trusted.clear()
            for held in runner.slots.in_engine():
                held.switch(weights, stale_cache=keep_cache)
            self.unproven, self._arrival = weights, (arrival, began) if arrival else None

    async def prove(self) -> None:
        """Thaw the engine and run the probe, or a self-test if there is no probe."""
        weights = self.unproven
        assert weights is not None
        try:
            await self._runner.thaw()
            if weights.probe is not None:
                await self._check(weights.probe)
            elif problem := await self_test(self._engine):
                raise Refused(f"under these weights, {problem}")
        except EngineDead:
            raise
        except Exception as error:
            self.lose()
            self._view.refuse(weights.weights_id, error, final=True)
            await self._runner.discard()
        else:
            self.trust()

    def trust(self) -> None:
        assert self.unproven is not None
        self.held, self.unproven, self.attempt = self.unproven, None, None
        self._view.refused.pop(self.held.weights_id, None)
        self._runner.trusted.set()
        if self._arrival is not None:
            arrival, began = self._arrival
            self._view.note_cost(self.held.weights_id, arrival.cost(began))
        log.info("serving version %d (%s)", self.held.version, self.held.weights_id)

    def _refuse(self, weights: WeightVersion, error: Exception, direct: bool) -> None:
        if direct and weights.source is not None:
            log.warning("the transfer of version %d failed; loading its checkpoint", weights.version)
            self._view.changed.set()
        else:
            self._view.refuse(weights.weights_id, error, final=True)

    async def _load(self, weights: WeightVersion, base: Base | None) -> Arrival | None:
        engine = self._engine
        if weights.weights_id == self._first[0].weights_id:
            await self._load_from(self._first[1], weights)
            return None
        fetched = self._fetcher.get(weights, engine.check_weights, base)
        assert fetched is not None
        try:
            if isinstance(fetched.ready, Base):
                await fetched.ready.engine.apply_deltas(weights)
                log.info("version %d was applied in place", weights.version)
            else:
                await self._load_from(fetched.ready, weights)
        finally:
            # The node's next patch can then change this checkpoint without copying it.
            if fetched.entry is not None:
                self._fetcher.forget(weights.weights_id)
        self._base = Base(engine, key_of(weights)) if isinstance(engine, InPlace) else None
        return fetched

    async def _load_from(self, local: LocalCopy, weights: WeightVersion) -> None:
        await asyncio.to_thread(local.check_unchanged)
        await self._engine.load_weights(local.folder, weights)
        try:
            await asyncio.to_thread(local.check_unchanged)
        except Refused as error:
            raise HalfLoaded(str(error)) from None

    async def _check(self, probe: Probe) -> None:
        scores = await asyncio.gather(*(self._engine.score(np.array(ids, np.int32)) for ids in probe.token_ids))
        gap = float(np.abs(np.concatenate(scores) - np.concatenate(probe.logprobs)).mean())
        info = self._engine.info
        exact = probe.full_precision and info.full_precision
        tolerance = probe.tolerance or probe_tolerance(full_precision=exact, quantised=info.quantization is not None)
        if not gap <= tolerance:
            raise Refused(
                f"the probe failed: logprobs differ from the trainer's by {gap:.4g} on average, and the "
                f"tolerance is {tolerance:g}; check that the probe was made from these weights"
            )
