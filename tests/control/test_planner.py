"""The planner, from every pair of wanted and actual state, and through every outcome of every step."""

import itertools
from typing import get_args

import pytest

from rollq_schemas.control import WAKE_TAGS, PauseMode, Sleep
from rollq_worker.control.planner import Actual, Step, Wanted, plan

NONE, WEIGHTS, KV_CACHE = frozenset(), frozenset({"weights"}), frozenset({"kv_cache"})
SLEEPS = [Sleep(*how) for how in itertools.product((1, 2), ("wait", "handback"), (NONE, WEIGHTS, KV_CACHE))]
WANTED = [Wanted(*how) for how in itertools.product((False, True), (None, *get_args(PauseMode)), (None, *SLEEPS))]
NOT_LOADED = ("ready", "downloading", "checking", "refused")
SERVING = Actual("loaded", "proven", True, "open", True, False, False, NONE, 0, False, NONE)
SERVE = Wanted(blocked=False, pause=None, sleep=None)


def every_actual_state():
    choices = {name: get_args(kind) or (False, True) for name, kind in Actual.__annotations__.items()}
    choices |= {"asleep": (NONE, WEIGHTS, KV_CACHE, WAKE_TAGS), "sleep_level": (0, 1, 2), "taken": (NONE,)}
    return [state for values in itertools.product(*choices.values()) if can_occur(state := Actual(*values))]


def can_occur(state):
    if bool(state.asleep) != bool(state.sleep_level) or (state.asleep and (state.busy or state.admission == "open")):
        return False
    if state.weights == "proven":
        return True
    has_nothing = state.weights == "none" and not state.busy and state.wanted_weights != "loaded"
    return not state.same_lineage and state.admission != "open" and (state.weights != "none" or has_nothing)


def without_weights(state):
    progress = NOT_LOADED if state.wanted_weights == "loaded" else [state.wanted_weights]
    return [state._replace(weights="none", same_lineage=False, busy=False, wanted_weights=how) for how in progress]


def outcomes(step, wanted, state):
    """What an engine may look like after the step, whether it went well or not."""
    state = state._replace(taken=state.taken | {step})
    match step:
        case Step.CLOSE | Step.OPEN:
            return [state._replace(admission="closed" if step is Step.CLOSE else "open")]
        case Step.DISCARD | Step.REQUEUE:
            return [state._replace(busy=False)]
        case Step.FREEZE | Step.THAW:
            return [state._replace(frozen=step is Step.FREEZE)]
        case Step.SLEEP:
            asleep = state._replace(asleep=WAKE_TAGS, sleep_level=wanted.sleep.level)
            return [
                state._replace(sleep_refused=True),
                *(without_weights(asleep) if asleep.sleep_level == 2 else [asleep]),
            ]
        case Step.WAKE_WEIGHTS | Step.WAKE_KV_CACHE:
            rest = state.asleep - (WEIGHTS if step is Step.WAKE_WEIGHTS else KV_CACHE)
            return [state._replace(asleep=rest) if rest else state._replace(asleep=NONE, sleep_level=0, frozen=False)]
        case Step.SWITCH:
            state = state._replace(frozen=state.frozen or not state.asleep)
            loaded = state._replace(wanted_weights="loaded", same_lineage=False)
            # After a direct transfer has failed, the worker fetches the checkpoint.
            failed = [state._replace(wanted_weights=how) for how in ("refused", "checking")]
            half_loaded = [lost for one in failed for lost in without_weights(one)]
            return [loaded._replace(weights="needs_probe"), loaded._replace(weights="untested"), *failed, *half_loaded]
        case Step.PROVE:
            state = state._replace(frozen=False)
            (refused,) = without_weights(state._replace(wanted_weights="refused"))
            return [state._replace(weights="proven"), refused]
        case Step.TRUST:
            return [state._replace(weights="proven")]
        case Step.RETEST:
            return [state, state._replace(unhealthy=False)]
        case Step.UPDATE_ADAPTERS:
            return [state]


def is_right(answer, wanted, state):
    """Whether a step is safe to take, or a state true to report."""
    closed, awake, proven = state.admission == "closed", not state.asleep, state.weights == "proven"
    is_held = wanted.blocked or wanted.pause or wanted.sleep
    may_serve = proven and awake and not (is_held or state.frozen or state.unhealthy)
    match answer:
        case Step.SWITCH:
            return closed and "weights" not in state.asleep and (state.same_lineage or not state.busy)
        case Step.SLEEP:
            return closed and awake and not state.busy
        case Step.OPEN:
            return may_serve and (state.wanted_weights == "loaded" or state.admission == "open")
        case Step.PROVE | Step.FREEZE | Step.THAW:
            return awake
        case Step.TRUST:
            return state.weights == "untested"
        case Step.UPDATE_ADAPTERS | Step.RETEST:
            return awake and proven and not (answer is Step.RETEST and state.frozen)
        case Step.DISCARD:
            return closed and state.unhealthy
        case Step.REQUEUE:
            return closed and (not proven or wanted.pause in ("handback", "freeze") or wanted.sleep.mode == "handback")
        case Step.WAKE_WEIGHTS | Step.WAKE_KV_CACHE:
            return ("weights" if answer is Step.WAKE_WEIGHTS else "kv_cache") in state.asleep
        case Step.CLOSE:
            return not closed
        case "serving":
            return may_serve and state.wanted_weights == "loaded" and state.admission == "open"
        case "fetching":
            return state.wanted_weights in ("downloading", "checking") and (closed or may_serve)
        case "draining":
            return closed and proven and state.busy and not state.frozen
        case "paused":
            return closed and is_held and (state.frozen if wanted.pause == "freeze" else not state.busy)
        case "asleep":
            if state.sleep_refused:
                return closed and not awake
            return closed and state.asleep == WAKE_TAGS - wanted.sleep.awake and state.sleep_level >= wanted.sleep.level
        case "needs_weights":
            return closed and state.wanted_weights == "refused"
        case "halted":
            return closed and (wanted.blocked or state.unhealthy)


def test_every_path_is_safe_and_ends_in_a_true_report():
    states, answers = every_actual_state(), set()

    def follow(wanted, state, path, explored):
        assert state not in path, f"the steps go round in a circle: {wanted}, {path}"
        if state not in explored:
            answers.add(answer := plan(wanted, state))
            assert is_right(answer, wanted, state), (answer, wanted, state)
            for outcome in outcomes(answer, wanted, state) if isinstance(answer, Step) else ():
                follow(wanted, outcome, (*path, state), explored)
            explored.add(state)

    for wanted in WANTED:
        explored = set()
        for state in states:
            follow(wanted, state, (), explored)
    assert answers == {*Step, "serving", "fetching", "draining", "paused", "asleep", "needs_weights", "halted"}


@pytest.mark.parametrize(
    ("wanted", "changes", "expected"),
    [
        (SERVE, {"wanted_weights": "ready"}, "CLOSE SWITCH PROVE UPDATE_ADAPTERS RETEST OPEN serving"),
        (SERVE, {"wanted_weights": "ready", "same_lineage": False}, "CLOSE draining"),
        (SERVE, {"wanted_weights": "downloading"}, "UPDATE_ADAPTERS RETEST OPEN fetching"),
        (SERVE._replace(pause="freeze"), {}, "CLOSE UPDATE_ADAPTERS FREEZE paused"),
        (SERVE._replace(pause="handback"), {}, "CLOSE REQUEUE UPDATE_ADAPTERS paused"),
    ],
)
def test_the_usual_paths(wanted, changes, expected):
    state, steps = SERVING._replace(**changes), []
    while isinstance(step := plan(wanted, state), Step):
        steps.append(step.name)
        state = outcomes(step, wanted, state)[0]
    assert " ".join([*steps, step]) == expected
