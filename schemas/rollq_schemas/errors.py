"""Every exception that rollq raises on purpose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rollq_schemas.text import redact

if TYPE_CHECKING:
    from rollq_schemas.results import Result


class RollqError(Exception):
    """The base of rollq's exceptions. No message shows the login or the query of a URL."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class _WithIds(RollqError):
    def __init__(self, message: str, ids: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)


class InvalidJob(RollqError, ValueError):
    """A job breaks a type or a limit. Nothing of that call was submitted."""


class JobConflict(_WithIds, InvalidJob):
    """`ids` are taken by jobs with other content. The call's other jobs were accepted."""


class QueueFull(_WithIds):
    """The backlog or Redis's memory is at its limit. `ids` were not accepted."""


class UnknownJob(_WithIds, LookupError):
    """Redis holds no job, or no longer the result, under `ids`."""


class UnreadableStore(_WithIds):
    """This process cannot read the workers' store. The results under `ids` stay there, unread."""


class WaitTimeout(RollqError, TimeoutError):
    """A wait ran out. The `unfinished` jobs go on, and `results` are those that had ended."""

    def __init__(self, message: str, unfinished: Sequence[str] = (), results: Sequence[Result] = ()) -> None:
        super().__init__(message)
        self.unfinished = list(unfinished)
        self.results = list(results)


class ControlError(RollqError):
    """A control call was refused. `workers` maps each worker concerned to its reason."""

    code: str | None = None
    """`needs_merging` if every worker refused an adapter, and merged weights could take its place."""

    def __init__(self, message: str, workers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.workers = dict(workers or {})


class ControlTimeout(ControlError, TimeoutError):
    """`workers` had not reached the wanted state at the deadline. That state stays in force."""


class RedisUnavailable(RollqError, ConnectionError):
    """Redis cannot be reached, refuses the login, is of a kind that rollq cannot use, or has lost published weights."""


class CorruptRecord(RollqError, ValueError):
    """Stored bytes do not decode, or were written in a newer format."""
