"""What a stream needs of whatever runs its groups: jobs, episodes, or either of them with further stages."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from rollq.training.samples import Rewardable
from rollq_schemas.episodes import MadeBy
from rollq_schemas.results import Failure
from rollq_schemas.runtime.tasks import cancel_all, wait_for_event

Reusable = Callable[[set[MadeBy]], bool]

_TICK_SECONDS = 1.0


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


class GroupTasks:
    """A task for each group, which goes on while the trainer steps.

    An error that a task lets through is no fault of its group. The stream raises it, and then starts the work again.
    """

    def __init__(self) -> None:
        self.ended: dict[str, EndedGroup] = {}
        self.moved_at = time.monotonic()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._error: Exception | None = None
        self._news = asyncio.Event()

    def running(self) -> list[str]:
        return [id for id, task in self._tasks.items() if not task.done()]

    def start(self, id: str, work: Callable[..., Awaitable[EndedGroup]], *args: Any) -> None:
        """Nothing happens if the group runs or has ended, or while an error has yet to be raised."""
        if id not in self._tasks and self._error is None:
            self._tasks[id], self.moved_at = asyncio.create_task(self._run(id, work, *args)), time.monotonic()

    async def stop(self, ids: Iterable[str]) -> None:
        await cancel_all([self._tasks.pop(id) for id in ids if id in self._tasks and not self._tasks[id].done()])

    def forget(self, id: str) -> None:
        self._tasks.pop(id, None)
        self.ended.pop(id, None)

    async def wait(self) -> None:
        if not (self.ended or self._error):
            await wait_for_event(self._news, _TICK_SECONDS)
            self._news.clear()

    def wake(self, error: Exception | None = None) -> None:
        self._error = self._error or error
        self._news.set()

    def raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    async def _run(self, id: str, work: Callable[..., Awaitable[EndedGroup]], *args: Any) -> None:
        try:
            self.ended[id] = await work(*args)
        except Exception as error:
            self._tasks.pop(id, None)
            self.wake(error)
        self.moved_at = time.monotonic()
        self.wake()
