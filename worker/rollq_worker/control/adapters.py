"""Which LoRA adapters the engine holds: the published ones, and those that named_adapters.py has found."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from rollq_schemas.control import WeightVersion
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.sources import LocalCopy
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, Refused

# So many adapters by name stay although no job uses them. One whose jobs are on their way back is safe for a while.
_UNUSED_ADAPTERS, _AWAITED_SECONDS = 8, 10.0
# An engine may die of other causes during a load, so an adapter is blamed only when this many have.
_DEATHS = 2


class Adapters:
    """The LoRA adapters that the engine holds. None leaves while a job uses it."""

    def __init__(self, engine: Engine, view: ControlView, fetcher: Fetcher, in_use: Callable[[], set[str]]) -> None:
        self.loaded: dict[str, str] = {}
        """The name of each published adapter that is loaded, by its weights id."""
        self._engine, self._view, self._fetcher, self._in_use = engine, view, fetcher, in_use
        self._used_at: dict[str, float] = {}
        """When each loaded adapter from `--adapters` was last used, by its weights id."""
        self._offered: list[tuple[Path, WeightVersion, asyncio.Future[Exception | None]]] = []

    def holds(self, adapter: WeightVersion) -> bool:
        return adapter.weights_id in self._used_at

    def note_use(self, adapter: WeightVersion, *, is_awaited: bool = False) -> None:
        if self.holds(adapter):
            self._used_at[adapter.weights_id] = time.monotonic() + (_AWAITED_SECONDS if is_awaited else 0)

    async def load_named(self, folder: Path, adapter: WeightVersion) -> None:
        """The next `follow` loads it, since only then is the engine known to be awake and between two updates."""
        self._offered.append((folder, adapter, failure := asyncio.get_running_loop().create_future()))
        self._view.changed.set()
        if error := await asyncio.shield(failure):
            raise error

    def current(self) -> dict[str, WeightVersion]:
        """The wanted adapters that are loaded."""
        adapters = self._view.control.adapters
        return {name: adapter for name, adapter in adapters.items() if adapter.weights_id in self.loaded}

    async def follow(self) -> None:
        """The engine must be awake."""
        wanted = self._view.control.adapters
        for name, adapter in wanted.items():
            id = adapter.weights_id
            if id not in self.loaded and id not in self._view.given_up and adapter.source is not None:
                await self._load(name, adapter)
        for id, name in list(self.loaded.items()):
            # Until its replacement has loaded, the record may yet revert to it.
            replaced = name not in wanted or (wanted[name].weights_id != id and wanted[name].weights_id in self.loaded)
            if replaced and id not in self._in_use():
                await self._engine.remove_adapter(id)
                del self.loaded[id]
        offered, self._offered = self._offered, []
        for folder, adapter, failure in offered:
            failure.set_result(await self._load_named(folder, adapter))
        while id := self._least_recently_used():
            del self._used_at[id]
            await self._engine.remove_adapter(id)

    def _least_recently_used(self) -> str:
        """The adapter to evict, or the empty string."""
        now, in_use = time.monotonic(), self._in_use() if len(self._used_at) > _UNUSED_ADAPTERS else set()
        unused = [(at, id) for id, at in self._used_at.items() if id not in in_use and at <= now]
        return min(unused)[1] if len(unused) > _UNUSED_ADAPTERS else ""

    async def _load_named(self, folder: Path, adapter: WeightVersion) -> Exception | None:
        id, unfinished = adapter.weights_id, self._view.unfinished_loads
        if unfinished.count(id) >= _DEATHS:
            return Refused(f"{_DEATHS} engines have died while loading it; see the worker's log")
        unfinished.append(id)
        try:
            if not self.holds(adapter):
                await self._engine.add_adapter(folder, adapter)
        except EngineDead:
            raise
        except Exception as error:
            unfinished.remove(id)
            return error
        unfinished.remove(id)
        self._used_at[id] = time.monotonic()
        return None

    async def _load(self, name: str, adapter: WeightVersion) -> None:
        # vLLM reads the files again after an eviction or a base update, so it gets a copy of its own.
        fetched, began = self._fetcher.get(adapter, self._engine.check_adapter, is_adapter=True), time.monotonic()
        if fetched is None:
            return
        assert isinstance(fetched.ready, LocalCopy)
        try:
            await self._engine.add_adapter(fetched.ready.folder, adapter)
        except Exception as error:
            self._view.refuse(adapter.weights_id, error, final=True)
            if isinstance(error, EngineDead):
                raise
        else:
            self.loaded[adapter.weights_id] = name
            self._view.note_cost(adapter.weights_id, fetched.cost(began))
