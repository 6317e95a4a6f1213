"""Which base weights the engine holds, and changing them without mislabelling a token."""

import asyncio
import logging
import time
from typing import Literal

import numpy as np

from rollq_schemas.control import Probe, Publication, place_of, probe_tolerance
from rollq_schemas.queue.control import Control
from rollq_worker.control.fetcher import Arrival, Fetcher
from rollq_worker.control.native_transfer import LETTING_GO_SECONDS, NativeReceiver
from rollq_worker.control.sources import LocalCopy, needs_download
from rollq_worker.control.staging import MovedOn
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, HalfLoaded, NativeTransfer, Refused, WeightTransfer
from rollq_worker.engines.checks import self_test
from rollq_worker.jobs.runner import Runner

log = logging.getLogger("rollq")

_LOOK_SECONDS = 0.05


class Weights:
    def __init__(
        self,
        engine: Engine,
        runner: Runner,
        view: ControlView,
        fetcher: Fetcher,
        first: tuple[Publication, LocalCopy],
        control: Control,
    ) -> None:
        self._control = control
        self.held: Publication | None = first[0]
        """This is None while the engine's weights are gone, half loaded or unproven."""
        self.unproven: Publication | None = None
        """Weights that are loaded, but whose probe or self-test has yet to run."""
        self._engine, self._runner, self._view, self._fetcher, self._first = engine, runner, view, fetcher, first
        self.attempt: Publication | None = None
        """Weights that are being loaded or proven."""
        self._attempt_is_direct = False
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

    def progress(self, publication: Publication) -> Literal["loaded", "ready", "downloading", "checking", "refused"]:
        """How far these weights have come. Asking starts their download, if one is needed."""
        if (present := self.held or self.unproven) is not None and present.weights_id == publication.weights_id:
            return "loaded"
        if self._asked[0] != publication.weights_id:
            self._asked = publication.weights_id, time.monotonic()
        if self._is_ready(publication):
            return "ready"
        if publication.weights_id in self._view.refused or not publication.has_files:
            return "refused"
        if self.held is not None and publication.undoes(self.held.version, self.held.weights_id):
            return "checking"  # No job may start meanwhile, because its tokens would be stale at once.
        # A checksum takes a reading of every byte, so that counts as a download.
        is_slow = publication.source is None or publication.checksum is not None or needs_download(publication.source)
        return "downloading" if is_slow else "checking"

    def may_keep_cache(self, publication: Publication) -> bool:
        """Weights that come back would meet the cache that later ones have filled under their salt."""
        is_newer = self.held is not None and place_of(self.held.weights_id) < place_of(publication.weights_id)
        return publication.keep_cache and is_newer

    def lose(self) -> None:
        self.held = self.unproven = self.attempt = None

    def blame_for_death(self, reason: str) -> None:
        """Weights under which the engine died are not tried again, or they would kill every next one."""
        if self.attempt is not None:
            self._refuse(self.attempt, EngineDead(reason), self._attempt_is_direct)

    def awaits_transfer(self, publication: Publication) -> bool:
        is_member = publication.transfer is not None and self._view.worker in publication.transfer.members
        return is_member and publication.weights_id not in self._view.tried_transfers

    def _is_ready(self, publication: Publication) -> bool:
        id = publication.weights_id
        if id in self._view.given_up:
            return False
        if self.awaits_transfer(publication) or id == self._first[0].weights_id:
            return True
        if not publication.has_files:
            if id not in self._view.refused:
                reason = f"version {publication.version} was sent directly and has no checkpoint; send it again"
                self._view.refuse(id, Refused(reason), final=True)
            return False
        return self._fetcher.get(publication, self._engine.check_weights) is not None

    async def switch(self, publication: Publication, timeout: float, *, began: float, keep_cache: bool) -> None:
        """The engine has been frozen since `began`, or is asleep. Running jobs go on if this succeeds."""
        id, direct = publication.weights_id, self.awaits_transfer(publication)
        before, runner = self.held, self._runner
        jobs = runner.slots.in_engine()
        await runner.hand_back([held for held in jobs if not held.can_switch_to(publication, keep_cache=keep_cache)])
        if publication.probe is not None:
            # If the probe fails, the jobs lose all that they have not stored.
            runner.checkpoints.save(runner.slots.in_engine())
        self.lose()
        self.attempt, self._attempt_is_direct = publication, direct
        try:
            if direct:
                arrival: Arrival | None = await self._receive(publication)
            else:
                async with asyncio.timeout(timeout):
                    arrival = await self._load(publication)
        except MovedOn:
            self.held, self.attempt = before, None
            self._fetcher.forget(id)
        except TimeoutError:
            raise EngineDead("loading the weights timed out") from None
        except EngineDead:
            raise
        except Exception as error:
            self.attempt = None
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
                held.switch(publication, stale_cache=keep_cache)
            self.unproven, self._arrival = publication, arrival and (arrival, began)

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
        self.held, self.unproven, self.attempt = self.unproven, None, None
        self._view.refused.pop(self.held.weights_id, None)
        self._runner.trusted.set()
        if self._arrival is not None:
            arrival, began = self._arrival
            self._view.note_cost(self.held.weights_id, arrival.cost(began))
        log.info("serving version %d (%s)", self.held.version, self.held.weights_id)

    def _refuse(self, publication: Publication, error: Exception, direct: bool) -> None:
        if direct and publication.source is not None:
            log.warning("the transfer of version %d failed; loading its checkpoint", publication.version)
            self._view.changed.set()
        else:
            self._view.refuse(publication.weights_id, error, final=True)

    async def _receive(self, publication: Publication) -> Arrival:
        """A newer update calls the transfer off, so a trainer that hangs cannot hold the fleet against it."""
        engine, id = self._engine, publication.weights_id
        assert publication.transfer is not None
        self._view.tried_transfers.append(id)
        if publication.transfer.is_native and isinstance(engine, NativeTransfer):
            size = await NativeReceiver(engine, self._control, self._view, publication).run()
            return Arrival(size, self._asked[1], self._asked[1])
        if publication.transfer.is_native or not isinstance(engine, WeightTransfer):
            raise Refused("this worker's engine takes weights only from checkpoints; publish one")
        if self._view.epoch_if_wanted(id) < 0:
            raise Refused("a newer update took its place")
        receiving = asyncio.ensure_future(engine.receive_weights(publication, self._view.worker))
        try:
            async with asyncio.timeout(publication.transfer.timeout + 30):
                while not receiving.done() and self._view.epoch_if_wanted(id) >= 0:
                    await asyncio.wait([receiving], timeout=_LOOK_SECONDS)
            if not receiving.done():
                engine.call_off_transfer()
            size = await asyncio.wait_for(receiving, LETTING_GO_SECONDS)
        finally:
            receiving.cancel()
        return Arrival(size, self._asked[1], self._asked[1])

    async def _load(self, publication: Publication) -> Arrival | None:
        if publication.weights_id == self._first[0].weights_id:
            await self._load_from(self._first[1], publication)
            return None
        fetched = self._fetcher.get(publication, self._engine.check_weights)
        assert fetched is not None
        async with self._fetcher.holding(publication, fetched.local):
            await self._load_from(fetched.local, publication)
        return fetched.arrival

    async def _load_from(self, local: LocalCopy, publication: Publication) -> None:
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
