"""The LoRA adapters that an engine holds."""

import itertools
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm.lora.request import LoRARequest

from rollq_schemas.control import MERGE
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import listing
from rollq_worker.engines.base import Refused, Rejected
from rollq_worker.engines.vllm.generation import translated
from rollq_worker.engines.vllm.peft_files import AdapterFiles


class _Loaded(NamedTuple):
    request: Any
    folder: tempfile.TemporaryDirectory[str]
    """vLLM reads the files again after an eviction, a sleep or a base update."""
    text_only: bool


class LoraAdapters:
    def __init__(self, llm: Any, files: AdapterFiles, on_all_ranks: Callable[..., Awaitable[list[Any]]]) -> None:
        self.llm = llm
        self._files = files
        self._on_all_ranks = on_all_ranks
        self._numbers = itertools.count(1)
        self._loaded: dict[str, _Loaded] = {}

    def check(self, folder: Path) -> None:
        self._files.read(folder)

    def request(self, weights_id: str | None, *, has_media: bool) -> Any:
        if weights_id is None:
            return None
        if has_media and self._loaded[weights_id].text_only:
            raise Rejected(
                "unsupported",
                "its adapter changes the image or audio encoder, which these workers leave out; start them with "
                f"`-- --enable-tower-connector-lora`, or {MERGE}",
            )
        return self._loaded[weights_id].request

    async def add(self, source: Path, weights_id: str) -> None:
        folder, number = tempfile.TemporaryDirectory(prefix="rollq-adapter-"), next(self._numbers)
        text_only = await in_background(partial(self._files.rewrite, source, Path(folder.name)))
        # The prefix cache is keyed by this name, so a new adapter never meets the cache of the one it replaces.
        adapter = LoRARequest(lora_name=weights_id, lora_int_id=number, lora_path=folder.name)
        with translated():
            await self.llm.add_lora(adapter)
        self._loaded[weights_id] = _Loaded(adapter, folder, text_only)
        # Each rank of a pipeline uses only its own layers, so a module counts as unused only if no rank uses it.
        if unused := set.intersection(*map(set, await self._on_all_ranks("rollq_unused_lora_modules", number))):
            await self.remove(weights_id)
            raise Refused(f"vLLM applies no adapter to {listing(sorted(unused), 3)}; {MERGE}")

    async def remove(self, weights_id: str) -> None:
        loaded = self._loaded.pop(weights_id)
        with translated(), loaded.folder:
            await self.llm.remove_lora(loaded.request.lora_int_id)

    async def evict_all(self) -> None:
        """vLLM loads an adapter again for the next request that names it."""
        with translated():
            for loaded in self._loaded.values():
                await self.llm.remove_lora(loaded.request.lora_int_id)

    def close(self) -> None:
        for loaded in self._loaded.values():
            loaded.folder.cleanup()
