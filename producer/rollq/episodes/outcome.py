"""Which of an episode's calls count, and whether its reward does.

An agent may hide any failed call behind a reward. So each call is noted before any work is done for it, and the note
goes only once its answer has been sent. When the episode ends, the notes that are left say whose fault it was:

- The policy ran into a limit. The reward stands.
- The policy's last call was refused for another reason, or the last call to one of `models` for any. The episode fails.
- A call got no answer, and no equal call has had one since. That is the infrastructure's fault, so no reward counts.
- A side call, under a name that is neither the policy's nor in `models`, decides nothing.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Collection

from rollq.episodes.log import EpisodeLog
from rollq_schemas.episodes import CallNote, Ending, LogEntry
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import Run
from rollq_schemas.results import Failure
from rollq_schemas.text import listing

POLICY = "policy"
"""A call that names no model asks for this one."""
LIMITS = ("context_length", "max_turns", "max_tokens")
UNANSWERED = Failure(
    "unanswered", "a call was cut off or given up; check the workers, and let the agent wait for every answer"
)

# An agent may end before its gateway has noted the last answer as sent.
_SETTLING_SECONDS, _POLL_SECONDS = 3.0, 0.01


def is_policys(model: str | None, policy: Collection[str]) -> bool:
    return model is None or model in policy


async def policy_of(queue: Queue, log: EpisodeLog, *more: str) -> list[str]:
    """The names under which the episode has called its policy. `more` are those of calls that are just beginning."""
    if log.state.policy is not None:
        return list(json.loads(log.state.policy))
    if len(names := _names(log, *more)) < 2:
        return names
    if not log.served_names:
        status = (await queue.control.snapshot()).status
        served = queue.control.model_names
        # Without a trainer to choose the adapter, the agent names it.
        log.served_names = served and served | set(() if log.settings.has_trainer else status.adapters)
    own = {POLICY, log.settings.job_fields.get("adapter"), *log.served_names}
    # An adapter from the workers' `--adapters` is known only by the turns that it has made.
    own |= {name for entry in log.turns for name, _, _ in entry.made_by if name and name == entry.model}
    return [name for name in names if name in own]


def delivered_turns(log: EpisodeLog) -> list[LogEntry]:
    """Without the turns whose answers got lost on the way, so that the agent had to ask again."""
    turns, unsent = log.turns, {note.job for note in log.notes.calls}
    asked = {entry.job: _question(entry) for entry in turns}
    followed = {one.after for one in turns if not one.begins and asked.get(one.after or "") != _question(one)}
    equal: dict[object, list[LogEntry]] = defaultdict(list)
    for entry in turns:
        equal[asked[entry.job]].append(entry)
    lost = set()
    for tries in equal.values():
        # An answer can also get lost after it was sent. But a client marks a call as resent even if its first try never
        # arrived, so that mark counts only where the agent has never asked the same again by itself.
        are_resent = all(entry.is_resent for entry in tries[1:])
        lost |= {entry.job for entry in tries[:-1] if are_resent or entry.job in unsent} - followed
    return [entry for entry in turns if entry.job not in lost]


async def judge(queue: Queue, log: EpisodeLog, given: float | Failure | None) -> tuple[Ending, bool]:
    """How the episode ends, after its agent has `given` a reward or failed, and whether a fault has spoilt that."""
    deadline, pause = time.monotonic() + _SETTLING_SECONDS, _POLL_SECONDS
    while True:
        models = list(log.unnoted.values())
        await log.refresh(queue, with_notes=True)
        policy = await policy_of(queue, log, *filter(None, models))
        unanswered, unnoted = unanswered_calls(log, policy), any(_counts(model, log, policy) for model in models)
        answered = {entry.job for entry in log.turns}
        if time.monotonic() > deadline or not (unnoted or any(note.job in answered for note in unanswered)):
            break
        await asyncio.sleep(pause := pause * 1.5)
    # The first release with episodes kept an open one's refusal in its state.
    notes = [*log.notes.calls, CallNote(None, None, log.state.failure if log.state.state == "open" else None)]
    refusals = {note.model: note.failure for note in notes if note.failure and not note.job}
    own = [refusal for model, refusal in refusals.items() if is_policys(model, policy)]
    if stale := next((refusal for refusal in own if refusal.code == "stale"), None):
        return Ending(stale, None, policy), False
    if unnoted or unanswered:
        return Ending(next((note.failure for note in unanswered if note.failure), UNANSWERED), None, policy), True
    if not policy and (names := _names(log)):
        why = f"its calls asked for {listing(map(repr, names))}, and none is served; call the policy {POLICY!r}"
        # While no worker has been seen, nobody can tell what is served.
        return Ending(Failure("no_policy", why), None, policy), not log.served_names
    last = [entry.limit for entry in log.turns if is_policys(entry.model, policy)][-1:]
    truncated = next((code for code in (*(refusal.code for refusal in own), *last) if code in LIMITS), None)
    # A refusal is the likely cause of whatever error the agent has ended with.
    causes = [refusal for refusal in own if refusal.code not in LIMITS or isinstance(given, Failure)]
    causes += (
        Failure(refusal.code, f"its call to {model!r} was refused: {refusal.message}")
        for model, refusal in refusals.items()
        if model in log.settings.models
    )
    return Ending(next(iter(causes), given), truncated, policy), False


def unanswered_calls(log: EpisodeLog, policy: Collection[str]) -> list[CallNote]:
    turns = log.turns
    latest = {_question(entry): entry.job for entry in turns}
    settled = {entry.job for entry in turns if latest[_question(entry)] != entry.job}
    settled |= {entry.after for entry in turns if entry.after and not entry.begins and entry.edit is None}
    notes = (note for note in log.notes.calls if note.job and note.job not in settled)
    return [note for note in notes if _counts(note.model, log, policy)]


async def end(queue: Queue, log: EpisodeLog, at: Run, ending: Ending, *, overrides: bool = False) -> None:
    await queue.episodes.end(log.id, ending, in_run=at[2], overrides=overrides)
    for one in log.queues(queue):
        await one.episodes.cancel_calls(log.id)


def _counts(model: str | None, log: EpisodeLog, policy: Collection[str]) -> bool:
    """The reward may rest on the models of other queues too."""
    return is_policys(model, policy) or model in log.settings.models


def _names(log: EpisodeLog, *more: str) -> list[str]:
    asked = {*(entry.model for entry in log.turns), *(note.model for note in log.notes.calls), *more}
    return sorted(name for name in asked if name is not None and name not in log.settings.models)


def _question(entry: LogEntry) -> object:
    return entry.model, entry.preamble, entry.messages
