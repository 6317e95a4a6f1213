"""What a worker knows of the control record. It outlives the engine."""

import asyncio
import logging
from collections import deque

from rollq_schemas.control import SLEEP_REFUSAL, ControlRecord, by_slot
from rollq_schemas.status import UpdateCost
from rollq_schemas.text import describe
from rollq_worker.engines.base import Refused

log = logging.getLogger("rollq")


class ControlView:
    def __init__(self, worker: str) -> None:
        self.worker = worker
        self.control = ControlRecord()
        self.blocked_reason: str | None = None
        """Why the record cannot be followed."""
        self.mismatch: str | None = None
        """How this worker's settings differ from those in the record."""
        self.refused: dict[str, str] = {}
        """The reason for each weights id, or sleep, that this worker will not take on."""
        self.refusal_codes: dict[str, str] = {}
        """The error code of each of those refusals that has one."""
        self.given_up: set[str] = set()
        """The ids of refusals that another try would not change."""
        self.retrying: dict[str, str] = {}
        """What went wrong with the fetches that are still being tried."""
        self.last_update: UpdateCost | None = None
        self.unreported: list[tuple[str, UpdateCost]] = []
        self._costed: deque[str] = deque(maxlen=256)
        self.tried_transfers: deque[str] = deque(maxlen=256)
        self.unfinished_loads: deque[str] = deque(maxlen=256)
        """The id of an adapter by name, once for each engine that has died while loading it."""
        self.changed = asyncio.Event()

    def observe(self, control: ControlRecord) -> None:
        if control.epoch < self.control.epoch and self._demands(control) != self._demands(self.control):
            had = self.control.weights.version if self.control.weights else 0
            self.halt(
                f"the control record went backwards, so Redis has lost writes; version {had} was wanted before. "
                "Publish the weights again, or resume the queue to accept the record as it is"
            )
            return
        self.control, self.blocked_reason = control, None
        self.changed.set()

    def forget_old_refusals(self) -> None:
        ids = {weights.weights_id for weights in by_slot(self.control).values()}
        if self.control.sleep_of(self.worker):
            ids.add(SLEEP_REFUSAL)
        self.refused = {id: reason for id, reason in self.refused.items() if id in ids}
        self.refusal_codes = {id: code for id, code in self.refusal_codes.items() if id in ids}
        self.given_up &= ids

    def note_retry(self, id: str, error: BaseException) -> None:
        if id not in self.retrying:
            log.warning("fetching %s again: %s", id, describe(error))
        self.retrying[id] = f"trying again: {describe(error)}"

    def note_cost(self, id: str, cost: UpdateCost) -> None:
        """Loading the same weights again, after a sleep or a restart, is no update."""
        if id not in self._costed:
            self._costed.append(id)
            self.last_update = cost
            self.unreported.append((id, cost))

    def halt(self, reason: str) -> None:
        if reason != self.blocked_reason:
            log.error("taking no jobs: %s", reason)
            self.blocked_reason = reason
            self.changed.set()

    def refuse(self, id: str, error: BaseException, *, final: bool) -> None:
        reason = describe(error)
        if self.refused.get(id) != reason:
            log.warning("refusing %s: %s", id, reason)
        self.refused[id] = reason
        if isinstance(error, Refused) and error.code:
            self.refusal_codes[id] = error.code
        self.retrying.pop(id, None)
        if final:
            self.given_up.add(id)
        self.changed.set()

    def _demands(self, control: ControlRecord) -> object:
        """All that the record asks of this worker. An older record that asks the same is no loss."""
        ids = {slot: weights.weights_id for slot, weights in by_slot(control).items()}
        return ids, control.paused_adapters, control.pause_of(self.worker), control.sleep_of(self.worker)
