"""An episode's settings, state and log. Its turns themselves are ordinary jobs and results."""

from typing import Any, Literal

import numpy as np
import xxhash
from msgspec import Struct

from rollq_schemas.jobs import Sampling
from rollq_schemas.limits import MAX_TURNS
from rollq_schemas.results import Failure, Result, Tokens

MESSAGES_FIELD = {"/v1/chat/completions": "messages", "/v1/responses": "input"}
"""The routes whose calls are turns, and where their bodies hold the conversation."""
PREAMBLE_FIELDS = ("tools", "instructions", "chat_template_kwargs")
"""Beside the messages, these decide what a prompt begins with. They seldom change from turn to turn."""

MadeBy = tuple[str, int, str]
"""An adapter's name or `BASE`, a version and a weights id."""
BASE = ""

UNANSWERED = Failure("unanswered", "its last call was given up, or cut off, before it had an answer")
"""Each call notes this failure on its episode as it begins, and an answer clears it."""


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
    """`X-Session-ID` opened it, so its calls are sampled as they ask, and its turns are stored whole and not pinned."""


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
    """Why it failed or, while it is open, why its latest call was refused."""

    @property
    def failure(self) -> Failure | None:
        return None if self.error_code is None else Failure(self.error_code, self.error or "")


class LogEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A call that was answered. Its digests let any process match the next call without reading any turn."""

    job: str
    run: int
    checksum: str
    after: str | None = None
    """The job of the turn whose messages this one's begin with."""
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


def checksum(token_ids: Tokens) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(token_ids, "<i4").data)


def made_by(result: Result) -> set[MadeBy]:
    found = {(BASE, span.version, span.weights_id) for rollout in result.rollouts for span in rollout.versions}
    if result.adapter:
        found.add((result.adapter, result.adapter_version or 0, result.adapter_weights_id or ""))
    return found
