"""Which base weights the engine holds, and changing them without mislabelling a token."""

import asyncio
import logging

import numpy as np

from rollq_schemas.control import Probe, Publication, probe_tolerance
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.sources import LocalCopy
from rollq_worker.control.view import Wanted
from rollq_worker.engines.base import Engine, EngineDead, HalfLoaded, Refused
from rollq_worker.jobs.faults import self_test
from rollq_worker.jobs.runner import Runner

log = logging.getLogger("rollq")


class Weights:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        wanted: Wanted,
        fetcher: Fetcher,
        first: tuple[Publication, LocalCopy],
    ) -> None:
        self.held: Publication | None = first[0]
        """None while the engine's weights are gone, half loaded or unproven."""
        self.unproven: Publication | None = None
        """Loaded, but its probe has yet to run."""
        self._engine = engine
        self._runner = runner
        self._wanted = wanted
        self._fetcher = fetcher
        self._first = first
        self._attempt: Publication | None = None
        self._attempt_is_direct = False

    def has(self, publication: Publication) -> bool:
        present = self.held or self.unproven
        return present is not None and present.weights_id == publication.weights_id

    def lose(self) -> None:
        self.held = self.unproven = self._attempt = None

    def blame_for_death(self, reason: str) -> None:
        """Weights under which the engine died are not tried again, or they would kill every next one."""
        if self._attempt is not None:
            self._refuse(self._attempt, EngineDead(reason), self._attempt_is_direct)

    def awaits_transfer(self, publication: Publication) -> bool:
        transfer, wanted = publication.transfer, self._wanted
        return (
            transfer is not None
            and wanted.worker in transfer.members
            and publication.weights_id not in wanted.tried_transfers
        )

    def is_ready(self, publication: Publication) -> bool:
        """Whether `switch` can begin. Starts the download if one is needed."""
        id = publication.weights_id
        if id in self._wanted.given_up:
            return False
        if self.awaits_transfer(publication):
            return True
        if id == self._first[0].weights_id:
            return True
        if publication.source is None:
            if id not in self._wanted.refused:
                reason = f"version {publication.version} was sent directly and has no checkpoint; send it again"
                self._wanted.refuse(id, Refused(reason), final=True)
            return False
        return self._fetcher.get(publication, self._engine.check_weights) is not None

    async def switch(self, publication: Publication, timeout: float) -> None:
        """The engine is frozen with its cache cleared, or asleep. Running jobs go on if this succeeds."""
        id, direct = publication.weights_id, self.awaits_transfer(publication)
        before = self.held
        await self._runner.prepare_switch(publication)
        self.lose()
        self._attempt, self._attempt_is_direct = publication, direct
        try:
            if direct:
                assert publication.transfer is not None
                self._wanted.tried_transfers.append(id)
                async with asyncio.timeout(publication.transfer.timeout + 30):
                    await self._engine.receive_weights(publication, self._wanted.worker)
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
                # A new engine starts with these very weights.
                raise EngineDead(f"the starting weights did not load again: {error}") from error
            self._refuse(publication, error, direct)
            if isinstance(error, Refused):
                self.held = before
            if self.held is None:
                await self._runner.hand_back()
        else:
            self._runner.switched(publication)
            self.unproven = publication

    async def prove(self, *, is_awake: bool = True) -> None:
        """Run the probe if there is one, and otherwise a self-test if that holds up no job. Either thaws the engine."""
        publication = self.unproven
        assert publication is not None
        try:
            if publication.probe is not None:
                await self._runner.thaw()
                await self._check(publication.probe)
            elif is_awake and not self._runner.is_busy:
                await self._runner.thaw()
                if problem := await self_test(self._engine):
                    raise Refused(f"under these weights, {problem}")
        except EngineDead:
            raise
        except Exception as error:
            self.lose()
            self._wanted.refuse(publication.weights_id, error, final=True)
            await self._runner.discard()
        else:
            self.held, self.unproven, self._attempt = publication, None, None
            self._wanted.refused.pop(publication.weights_id, None)
            self._runner.trust()
            log.info("serving version %d (%s)", publication.version, publication.weights_id)

    def _refuse(self, publication: Publication, error: Exception, direct: bool) -> None:
        if direct and publication.source is not None:
            log.warning("the transfer of version %d failed; loading its checkpoint", publication.version)
            self._wanted.changed.set()
        else:
            self._wanted.refuse(publication.weights_id, error, final=True)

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
