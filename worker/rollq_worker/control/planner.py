"""Decides the next step that takes an engine toward the control record. It is pure: executor.py takes the steps.

The order is always the same: make way by closing and emptying the engine, then sleep, wake or load, and then serve.
A test follows every pair of wanted and actual states through every outcome of every step. It checks that each step is
safe, and that each reported state is true.
"""

from enum import Enum
from typing import Literal, NamedTuple

from rollq_schemas.control import WAKE_TAGS, PauseMode, Sleep, WakeTag
from rollq_schemas.status import WorkerState


class Step(Enum):
    """Each value names the step in a message."""

    CLOSE = "closing the engine to new jobs"
    DISCARD = "dropping the running jobs"
    REQUEUE = "requeueing jobs"
    FREEZE = "pausing"
    THAW = "thawing"
    SLEEP = "going to sleep"
    WAKE_WEIGHTS = "waking the weights"
    WAKE_KV_CACHE = "waking the KV cache"
    SWITCH = "changing the weights"
    PROVE = "the probe"
    TRUST = "accepting the weights"
    UPDATE_ADAPTERS = "loading adapters"
    RETEST = "the self-test"
    OPEN = "opening the engine to jobs"


class Wanted(NamedTuple):
    """What the control record asks of this worker, beside its weights."""

    blocked: bool
    """Whether the record cannot be followed, because it is corrupt or Redis has lost writes."""
    pause: PauseMode | None
    sleep: Sleep | None


class Actual(NamedTuple):
    wanted_weights: Literal["loaded", "ready", "downloading", "checking", "refused"]
    """How far the wanted weights have come. Jobs start during a download, but not during a check."""
    weights: Literal["none", "needs_probe", "untested", "proven"]
    """The state of whichever weights the engine holds."""
    same_lineage: bool
    """Whether running jobs may go on under the wanted weights."""
    admission: Literal["open", "closing", "closed"]
    busy: bool
    frozen: bool
    unhealthy: bool
    asleep: frozenset[WakeTag]
    sleep_level: int
    sleep_refused: bool
    taken: frozenset[Step]
    """The steps taken since the record was read. Some leave no other trace, and are taken once each time."""


def plan(wanted: Wanted, actual: Actual) -> Step | WorkerState:
    """The next step, or the state to report if there is nothing to do until something changes."""
    if wanted.blocked:
        return "halted" if actual.admission == "closed" else Step.CLOSE
    return _make_way(wanted, actual) or _sleep_or_load(wanted, actual) or _serve(wanted, actual)


def _make_way(wanted: Wanted, actual: Actual) -> Step | WorkerState | None:
    """Keep new jobs out, and see the running ones out, as far as the later steps need it."""
    pause, sleep = wanted.pause, wanted.sleep
    # A download can take minutes, so a worker that is serving goes on with the jobs from before the update.
    serves_on = actual.wanted_weights == "downloading" and actual.admission == "open"
    may_serve = actual.wanted_weights == "loaded" or serves_on
    if (pause or sleep or actual.unhealthy or not may_serve) and actual.admission != "closed":
        return Step.CLOSE
    if not actual.busy:
        return None
    if actual.unhealthy:
        return Step.DISCARD
    must_empty = sleep is not None or (actual.wanted_weights == "ready" and not actual.same_lineage)
    # Jobs under a freeze, or under unproven weights, would never leave by themselves.
    are_stuck = pause == "freeze" or actual.weights != "proven"
    if pause == "handback" or (sleep and sleep.mode == "handback") or (must_empty and are_stuck):
        return Step.REQUEUE
    if must_empty:
        return Step.THAW if actual.frozen else "draining"
    return None


def _sleep_or_load(wanted: Wanted, actual: Actual) -> Step | WorkerState | None:
    sleep, asleep = wanted.sleep, actual.asleep
    to_sleep = WAKE_TAGS - sleep.awake if sleep else frozenset()
    if sleep and to_sleep and not actual.sleep_refused and (sleep.level > actual.sleep_level or to_sleep - asleep):
        # An engine goes to sleep only as a whole, and only when it is wide awake.
        return Step.WAKE_WEIGHTS if "weights" in asleep else Step.WAKE_KV_CACHE if asleep else Step.SLEEP
    if "weights" in asleep - to_sleep:
        return Step.WAKE_WEIGHTS
    if actual.wanted_weights == "ready" and "weights" not in asleep:
        return Step.SWITCH
    if "kv_cache" in asleep - to_sleep:
        # Loading needs spare memory, so the KV cache sleeps on while the weights are on their way.
        on_their_way = actual.wanted_weights in ("downloading", "checking") and "weights" not in asleep
        return "fetching" if on_their_way else Step.WAKE_KV_CACHE
    # New weights without a probe get a self-test instead, unless the engine sleeps or that would hold up jobs.
    if actual.weights == "untested" and (asleep or actual.busy):
        return Step.TRUST
    if asleep:
        return "asleep"
    return Step.PROVE if actual.weights in ("needs_probe", "untested") else None


def _serve(wanted: Wanted, actual: Actual) -> Step | WorkerState:
    has_weights = actual.weights == "proven"
    if has_weights and Step.UPDATE_ADAPTERS not in actual.taken:
        return Step.UPDATE_ADAPTERS
    if actual.frozen != (wanted.pause == "freeze"):
        return Step.THAW if actual.frozen else Step.FREEZE
    if actual.wanted_weights == "refused":
        return "needs_weights"
    if wanted.pause or wanted.sleep:
        return "draining" if actual.busy and not actual.frozen else "paused"
    if has_weights and Step.RETEST not in actual.taken:
        return Step.RETEST
    if actual.unhealthy:
        return "halted"
    is_current = actual.wanted_weights == "loaded"
    if has_weights and (is_current or actual.admission == "open") and Step.OPEN not in actual.taken:
        return Step.OPEN
    return "serving" if is_current else "fetching"
