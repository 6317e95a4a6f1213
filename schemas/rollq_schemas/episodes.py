"""An episode's settings, state and log. Its turns themselves are ordinary jobs and results."""

from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from msgspec import Struct

from rollq_schemas.jobs import ANTHROPIC_ROUTE, RESPONSES_ROUTE, Sampling
from rollq_schemas.limits import MAX_TURNS
from rollq_schemas.results import Failure, Result, Tokens

COMPLETIONS_ROUTE = "/v1/completions"
MESSAGES_FIELD = {
    "/v1/chat/completions": "messages",
    COMPLETIONS_ROUTE: "prompt",
    RESPONSES_ROUTE: "input",
    ANTHROPIC_ROUTE: "messages",
}
"""The routes whose calls are turns, and where their bodies hold the conversation."""
PREAMBLE_FIELDS = ("tools", "instructions", "chat_template_kwargs", "system")
"""Beside the messages, these decide what a prompt begins with. They seldom change from turn to turn."""

MadeBy = tuple[str, int, str]
"""An adapter's name or `BASE`, a version and a weights id."""
BASE = ""


class EpisodeSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the trainer has decided for every turn."""

    sampling: Sampling = Sampling()
    job_fields: dict[str, Any] = {}
    max_turns: int = MAX_TURNS
    max_tokens: int | None = None
    task: str = ""
    """A digest of the task, to notice a restore with other tasks."""
    has_trainer: bool = False
    """It was opened from Python, and not by an agent's first call."""
    is_secret: bool = False
    """Nobody can guess its id, so whoever knows the id may make its calls."""
    is_session: bool = False
    """`X-Session-ID` opened it, so its calls are sampled as they ask, and its turns are stored whole and not kept."""
    models: dict[str, str] = {}
    """The queue of each model that is not the policy, such as a judge."""
    pin: str = ""
    """The pin that its turns run under, whichever gateway takes its calls."""


class EpisodeState(Struct, frozen=True, kw_only=True):
    """The part of an episode's hash that changes."""

    born: str
    """This is new each time the id is used for a new episode."""
    state: Literal["open", "done", "failed"]
    run: int = 1
    """This counts up each time the agent starts again."""
    token: str
    """This is new for each run, and tells the calls of an earlier run's agent apart."""
    since: int = 1
    """The last run that departed from the log. The turns of the runs before it are never replayed."""
    reward: float | None = None
    error_code: str | None = None
    error: str | None = None
    truncated: str | None = None
    """The limit that the policy ran into."""
    policy: str | None = None
    """Once it has ended, the policy's model names as JSON."""

    @property
    def failure(self) -> Failure | None:
        return None if self.error_code is None else Failure(self.error_code, self.error or "")


class LogEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A call that was answered. Its digests let any process match the next call without reading any turn."""

    job: str
    run: int
    checksum: str
    after: str | None = None
    """The job of the turn that this one follows, or may at least share its first tokens with."""
    call: str
    """A digest of the whole request."""
    messages: str
    """A digest of all its `count` messages."""
    count: int
    preamble: str
    reply: tuple[str, str]
    """Digests of the reply's text and tool calls, and of its reasoning."""
    response: str | None = None
    """The id that the Responses API gave the reply."""
    edit: str | None = None
    """What the agent has changed of the turn that this one follows."""
    tokens: int
    made_by: list[MadeBy]
    model: str | None = None
    """The name that the call asked for. Turns from before names were kept have none, and are all the policy's."""
    number: int = 0
    """This tells equal calls apart."""
    kept: int | None = None
    """How many messages it shares with `after`, unless it has them all and adds more."""
    prefixes: list[str] = []
    """Digests of the beginnings of its messages that no earlier turn has."""
    begins: bool = False
    """It follows no reply of `after`, but begins a conversation."""
    reply_length: int = 0
    """Only a completion has this, since nothing marks the end of its reply in the next prompt."""
    is_resent: bool = False
    """Its client said that an earlier try of this call had got no answer."""
    limit: str | None = None
    """The limit of the context or of the episode that cut its reply short."""
    images: list[str] = []
    """The names of the files that its job holds, which the jobs that follow it leave out."""


class CallNote(Struct, frozen=True, omit_defaults=True):
    """A call whose agent has had no answer. It is written before any work, and deleted once the answer is sent."""

    model: str | None
    """None stands for a request that could not be read."""
    job: str | None = None
    failure: Failure | None = None


class Notes(NamedTuple):
    """What an episode's hash holds beside its settings and its state."""

    calls: list[CallNote]
    info: dict[str, Any]
    turn_rewards: dict[str, float]
    """By job."""


class Ending(NamedTuple):
    outcome: float | Failure | None
    """None if the episode is done, and a stream's `reward` has yet to grade it."""
    truncated: str | None = None
    policy: list[str] | None = None


def checksum(token_ids: Tokens) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(token_ids, "<i4").data)


def made_by(result: Result) -> set[MadeBy]:
    found = {(BASE, span.version, span.weights_id) for rollout in result.rollouts for span in rollout.versions}
    if result.adapter:
        found.add((result.adapter, result.adapter_version or 0, result.adapter_weights_id or ""))
    return found
