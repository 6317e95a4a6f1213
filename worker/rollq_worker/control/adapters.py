"""Which LoRA adapters the engine holds. A replaced one stays until its last running job has ended."""

from rollq_schemas.control import Publication
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.wanted import Wanted
from rollq_worker.engines.base import Engine, EngineDead


class Adapters:
    def __init__(self, engine: Engine, wanted: Wanted, fetcher: Fetcher) -> None:
        self.loaded: set[str] = set()
        self._engine = engine
        self._wanted = wanted
        self._fetcher = fetcher

    def current(self) -> dict[str, Publication]:
        """The wanted adapters that are loaded."""
        adapters = self._wanted.control.adapters
        return {name: adapter for name, adapter in adapters.items() if adapter.weights_id in self.loaded}

    async def follow(self, in_use: set[str]) -> None:
        """The engine must be awake."""
        wanted = {adapter.weights_id: adapter for adapter in self._wanted.control.adapters.values()}
        for id in self.loaded - wanted.keys() - in_use:
            await self._engine.remove_adapter(id)
            self.loaded.remove(id)
        for id, adapter in wanted.items():
            if id not in self.loaded and id not in self._wanted.given_up and adapter.source is not None:
                await self._load(adapter)

    async def _load(self, adapter: Publication) -> None:
        # vLLM reads the files again after an eviction or a base update, so it gets a copy of its own.
        local = self._fetcher.get(adapter, self._engine.check_adapter, copy=True)
        if local is None:
            return
        try:
            await self._engine.add_adapter(local.folder, adapter)
        except Exception as error:
            self._wanted.refuse(adapter.weights_id, error, final=True)
            if isinstance(error, EngineDead):
                raise
        else:
            self.loaded.add(adapter.weights_id)
