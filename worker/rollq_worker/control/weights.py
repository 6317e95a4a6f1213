"""Which base weights the engine holds, and changing them without mislabelling a token."""

import asyncio
import logging
from typing import Literal

import numpy as np

from rollq_schemas.control import Probe, Publication, probe_tolerance
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.sources import LocalCopy, needs_download
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, HalfLoaded, Refused, WeightTransfer
from rollq_worker.engines.checks import self_test
from rollq_worker.jobs.runner import Runner

log = logging.getLogger("rollq")


class Weights:
    def __init__(
        self, engine: Engine, runner: Runner, view: ControlView, fetcher: Fetcher, first: tuple[Publication, LocalCopy]
    ) -> None:
        self.held: Publication | None = first[0]
        """This is None while the engine's weights are gone, half loaded or unproven."""
        self.unproven: Publication | None = None
        """Weights that are loaded, but whose probe or self-test has yet to run."""
        self._engine, self._runner, self._view, self._fetcher, self._first = engine, runner, view, fetcher, first
        self._attempt: Publication | None = None
        self._attempt_is_direct = False
        # This engine has started with these weights, whatever became of the one before.
        view.refused.pop(first[0].weights_id, None)
        view.given_up.discard(first[0].weights_id)

    @property
    def state(self) -> Literal["none", "needs_probe", "untested", "proven"]:
        if self.unproven is not None:
            return "untested" if self.unproven.probe is None else "needs_probe"
        return "none" if self.held is None else "proven"

    def progress(self, publication: Publication) -> Literal["loaded", "ready", "downloading", "checking", "refused"]:
        """How far these weights have come. Asking starts their download, if one is needed."""
        if (present := self.held or self.unproven) is not None and present.weights_id == publication.weights_id:
            return "loaded"
        if self._is_ready(publication):
            return "ready"
        if publication.weights_id in self._view.refused or publication.source is None:
            return "refused"
        return "downloading" if needs_download(publication.source) else "checking"

    def lose(self) -> None:
        self.held = self.unproven = self._attempt = None

    def blame_for_death(self, reason: str) -> None:
        """Weights under which the engine died are not tried again, or they would kill every next one."""
        if self._attempt is not None:
            self._refuse(self._attempt, EngineDead(reason), self._attempt_is_direct)

    def awaits_transfer(self, publication: Publication) -> bool:
        is_member = publication.transfer is not None and self._view.worker in publication.transfer.members
        return is_member and publication.weights_id not in self._view.tried_transfers

    def _is_ready(self, publication: Publication) -> bool:
        id = publication.weights_id
        if id in self._view.given_up:
            return False
        if self.awaits_transfer(publication) or id == self._first[0].weights_id:
            return True
        if publication.source is None:
            if id not in self._view.refused:
                reason = f"version {publication.version} was sent directly and has no checkpoint; send it again"
                self._view.refuse(id, Refused(reason), final=True)
            return False
        return self._fetcher.get(publication, self._engine.check_weights) is not None

    async def switch(self, publication: Publication, timeout: float) -> None:
        """The engine is frozen with its cache cleared, or asleep. Running jobs go on if this succeeds."""
        id, direct = publication.weights_id, self.awaits_transfer(publication)
        before, runner = self.held, self._runner
        await runner.hand_back([held for held in runner.slots.in_engine() if not held.can_switch_to(publication)])
        if publication.probe is not None:
            # If the probe fails, the jobs lose all that they have not stored.
            runner.checkpoints.save(runner.slots.in_engine())
        self.lose()
        self._attempt, self._attempt_is_direct = publication, direct
        try:
            if direct:
                assert publication.transfer is not None
                self._view.tried_transfers.append(id)
                if not isinstance(self._engine, WeightTransfer):
                    raise Refused("this worker's engine takes weights only from checkpoints; publish one")
                async with asyncio.timeout(publication.transfer.timeout + 30):
                    await self._engine.receive_weights(publication, self._view.worker)
            else:
                async with asyncio.timeout(timeout):
                    await self._load(publication)
        except TimeoutError:
            raise EngineDead("loading the weights timed out") from None
        except EngineDead:
            raise
        except Exception as error:
            self._attempt = None
            if isinstance(error, HalfLoaded) and id == self._first[0].weights_id:
                # A new engine starts with these very weights, so a restart is the way to get them back.
                raise EngineDead(f"the starting weights did not load again: {error}") from error
            self._refuse(publication, error, direct)
            if isinstance(error, Refused):
                self.held = before
            if self.held is None:
                await runner.hand_back(runner.slots.in_engine())
        else:
            runner.trusted.clear()
            for held in runner.slots.in_engine():
                held.switch(publication)
            self.unproven = publication

    async def prove(self) -> None:
        """Thaw the engine and run the probe, or a self-test if there is no probe."""
        publication = self.unproven
        assert publication is not None
        try:
            await self._runner.thaw()
            if publication.probe is not None:
                await self._check(publication.probe)
            elif problem := await self_test(self._engine):
                raise Refused(f"under these weights, {problem}")
        except EngineDead:
            raise
        except Exception as error:
            self.lose()
            self._view.refuse(publication.weights_id, error, final=True)
            await self._runner.discard()
        else:
            self.trust()

    def trust(self) -> None:
        assert self.unproven is not None
        self.held, self.unproven, self._attempt = self.unproven, None, None
        self._view.refused.pop(self.held.weights_id, None)
        self._runner.trusted.set()
        log.info("serving version %d (%s)", self.held.version, self.held.weights_id)

    def _refuse(self, publication: Publication, error: Exception, direct: bool) -> None:
        if direct and publication.source is not None:
            log.warning("the transfer of version %d failed; loading its checkpoint", publication.version)
            self._view.changed.set()
        else:
            self._view.refuse(publication.weights_id, error, final=True)

    async def _load(self, publication: Publication) -> None:
        is_first = publication.weights_id == self._first[0].weights_id
        local = self._first[1] if is_first else self._fetcher.get(publication, self._engine.check_weights)
        assert local is not None
        await asyncio.to_thread(local.check_unchanged)
        await self._engine.load_weights(local.folder, publication)
        try:
            await asyncio.to_thread(local.check_unchanged)
        except Refused as error:
            raise HalfLoaded(str(error)) from None

    async def _check(self, probe: Probe) -> None:
        scores = await asyncio.gather(*(self._engine.score(np.array(ids, np.int32)) for ids in probe.token_ids))
        gap = float(np.abs(np.concatenate(scores) - np.concatenate(probe.logprobs)).mean())
        info = self._engine.info
        exact = probe.full_precision and info.full_precision
        tolerance = probe.tolerance or probe_tolerance(full_precision=exact, quantised=info.quantised)
        if not gap <= tolerance:
            raise Refused(
                f"the probe failed: logprobs differ from the trainer's by {gap:.4g} on average, and the "
                f"tolerance is {tolerance:g}; check that the probe was made from these weights"
            )
