"""What a stream needs of whatever runs its groups: jobs, episodes, or either of them with further stages."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from rollq.training.samples import Rewardable
from rollq_schemas.episodes import MadeBy
from rollq_schemas.results import Failure

Reusable = Callable[[set[MadeBy]], bool]


class EndedGroup(NamedTuple):
    value: Any = None
    """What the stream yields."""
    samples: Sequence[Rewardable] = ()
    """A group that is of no use may have them too, for the archive and the metrics."""
    drop: str | None = None
    """The reason, if the group is of no use."""
    error: Failure | None = None
    is_inherited: bool = False
    """It was begun before the restore. If it is stale, it runs again even where others would be dropped."""
    jobs: Sequence[str] = ()
    """The ids that another process needs to fetch it."""


class GroupSource(Protocol):
    """Runs the groups of one stream."""

    noun: str
    """What messages call one of the user's items."""
    is_local: bool
    """Whether its work runs in this process, and so must end before the client is closed."""
    listening: AbstractAsyncContextManager[Any]
    """`run` and `wait` are called inside this block."""
    ended: dict[str, EndedGroup]
    """The source puts each group here as it ends, and its caller takes it out."""

    def admit(self, id: str, item: Any) -> tuple[Any, Any]:
        """Check one of the user's items. Returns it as `run` and `on_drop` get it, and as plain data or None."""

    def revive(self, data: Any) -> Any:
        """The item of which `admit` made this data. Raises `LookupError` if this process cannot make it."""

    async def run(self, items: dict[str, Any], reusable: Reusable | None) -> None:
        """Begin those that are not under way. After a restore, `reusable` says which earlier tokens still count."""

    async def wait(self) -> None:
        """Return once a group has ended, or after about a second."""

    def wake(self) -> None:
        """End the present or the next `wait`."""

    async def explanation(self) -> str:
        """Why groups do not end, as a clause for the end of a timeout's message."""

    async def release(self, ids: list[str]) -> None:
        """These groups are yielded or dropped. Stop what still runs, and let Redis drop their results."""

    async def forget(self, ids: list[str], *, unless_held: bool) -> int:
        """Purge these groups' jobs, and return how many. `unless_held` spares those that a consumer group holds."""

    async def cancel(self, open_ids: list[str]) -> None:
        """Stop all work, because the stream is closed."""

    def persist(self) -> None:
        """A saved state names the groups from now on. Until then, they are of no use without this process."""
