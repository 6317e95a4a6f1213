"""Which LoRA adapters the engine holds. A replaced one stays until its last running job has ended."""

import time

from rollq_schemas.control import Publication
from rollq_worker.control.fetcher import Fetcher
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, EngineDead, Lora, Refused


class Adapters:
    def __init__(self, engine: Engine, view: ControlView, fetcher: Fetcher) -> None:
        self.loaded: dict[str, str] = {}
        """The name of each loaded adapter, by its weights id."""
        self._engine, self._view, self._fetcher = engine if isinstance(engine, Lora) else None, view, fetcher

    def current(self) -> dict[str, Publication]:
        """The wanted adapters that are loaded."""
        adapters = self._view.control.adapters
        return {name: adapter for name, adapter in adapters.items() if adapter.weights_id in self.loaded}

    async def follow(self, in_use: set[str]) -> None:
        """The engine must be awake."""
        wanted = self._view.control.adapters
        for name, adapter in wanted.items():
            id = adapter.weights_id
            if id not in self.loaded and id not in self._view.given_up and adapter.source is not None:
                await self._load(name, adapter)
        for id, name in list(self.loaded.items()):
            # Until its replacement has loaded, the record may yet revert to it.
            replaced = name not in wanted or (wanted[name].weights_id != id and wanted[name].weights_id in self.loaded)
            if self._engine and replaced and id not in in_use:
                await self._engine.remove_adapter(id)
                del self.loaded[id]

    async def _load(self, name: str, adapter: Publication) -> None:
        if self._engine is None:
            return self._view.refuse(adapter.weights_id, Refused("this worker's engine has no adapters"), final=True)
        # vLLM reads the files again after an eviction or a base update, so it gets a copy of its own.
        fetched, began = self._fetcher.get(adapter, self._engine.check_adapter, is_adapter=True), time.monotonic()
        if fetched is None:
            return None
        try:
            await self._engine.add_adapter(fetched.local.folder, adapter)
        except Exception as error:
            self._view.refuse(adapter.weights_id, error, final=True)
            if isinstance(error, EngineDead):
                raise
        else:
            self.loaded[adapter.weights_id] = name
            self._view.note_cost(adapter.weights_id, fetched.arrival.cost(began))
