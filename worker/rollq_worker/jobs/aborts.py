"""Answers the aborted jobs that are in no engine: those that were waiting, and those of a worker that has died.

Each gets the answer that its stored tokens make. That takes no slot and generates nothing, so it goes on beside the
main loop, whether the engine serves, is paused or sleeps. The runner cuts the aborted jobs that are in its own engine.
"""

import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rollq_schemas.codec.results import PackedResult, size_of
from rollq_schemas.control import ControlRecord, WeightVersion
from rollq_schemas.queue.leases import Claim
from rollq_schemas.results import ABORTED, Failure
from rollq_schemas.runtime.tasks import Supervisor, off_loop
from rollq_schemas.text import describe, printable
from rollq_worker.engines.base import Engine, Rejected
from rollq_worker.jobs import WorkerContext
from rollq_worker.jobs.drivers import prepare
from rollq_worker.jobs.held_job import HeldJob

log = logging.getLogger("rollq")


class Aborts:
    def __init__(self, worker: WorkerContext, engine: Engine, tasks: Supervisor, on_end: Callable[[], None]) -> None:
        self.held: set[str] = set()
        """The ids of the jobs that are being answered."""
        self._worker, self._engine, self._tasks, self._on_end = worker, engine, tasks, on_end

    def answer(self, claims: Sequence[Claim], control: ControlRecord) -> None:
        for claim in claims:
            self.held.add(claim.id)
            held = HeldJob(claim, self._engine.info)
            held.is_aborted, held.task = True, self._tasks.spawn(self._answer(held, control))

    async def _answer(self, held: HeldJob, control: ControlRecord) -> None:
        claim, outbox = held.claim, self._worker.outbox
        try:
            driver = await prepare(held, self._worker, self._engine)
            self._take_on(held, control)
            result = await driver.run(lambda: None, lambda: None)
            assert result is not None
            packed = await off_loop(sum(map(size_of, result.rollouts)), PackedResult, result)
            outbox.deliver(claim, held.job, result, packed, 0)
        except Rejected as error:
            outbox.fail(claim, Failure(error.code, str(error)))
        except Exception as error:
            # A trainer is waiting, and it can send the request again, so no other worker gets a try.
            log.warning("cannot answer the aborted job %s: %s", printable(claim.id), describe(error))
            outbox.fail(claim, ABORTED)
        finally:
            self.held.discard(claim.id)
            self._on_end()

    def _take_on(self, held: HeldJob, control: ControlRecord) -> None:
        """No token is made, so the queue's weights stand in for the engine's, and no adapter is loaded."""
        assert control.weights is not None
        held.weights, held.wanted = [control.weights], control.weights
        may_be_an_adapter = self._worker.settings.adapters and held.model not in self._engine.info.model_names
        if held.job.adapter is None and (held.model in control.adapters or may_be_an_adapter):
            held.job = replace(held.job, adapter=held.model)
        held.adapter = control.adapters.get(held.job.adapter or "")
        stored = next((sample.adapter for sample in held.samples.values() if sample.adapter), None)
        if held.adapter is None and stored is not None:
            # The record knows no adapter by name, so the one that made the stored tokens stands.
            held.adapter = WeightVersion(version=stored[1], weights_id=stored[0], lineage=stored[0])
