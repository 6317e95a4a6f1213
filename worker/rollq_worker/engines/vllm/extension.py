"""Methods that vLLM mixes into the process of each rank, to be called by collective RPC.

Weights come from files or from a direct transfer, and both end in `reload`. The methods return their errors, because an
exception on one rank leaves vLLM's RPC queues out of step.
"""

import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from rollq_schemas.text import describe
from rollq_schemas.weights import kind_of
from rollq_worker.engines.vllm import rank_patches
from rollq_worker.engines.vllm.flags import USER_EXTENSION
from rollq_worker.engines.vllm.in_place import Patcher
from rollq_worker.engines.vllm.launch import report_the_first_error
from rollq_worker.engines.vllm.layout import Item, read_files, starting_layout
from rollq_worker.engines.vllm.receiving import BucketReceiver, Receiver
from rollq_worker.engines.vllm.reloading import LoadWatch, Outcome, reload

# vLLM takes one extension class, so the operator's own becomes this one's base.
_Base: Any = pkgutil.resolve_name(name) if (name := os.environ.get(USER_EXTENSION)) else object

# vLLM imports this module before it builds the model.
report_the_first_error()
rank_patches.watch_loads(LoadWatch)
rank_patches.around_processing(lambda model, model_config: model.rollq_load_watch.processing(model_config))
if current_platform.is_cpu():
    rank_patches.keep_plain_cpu_weights()
    rank_patches.repair_cpu_adapters()
    rank_patches.repair_cpu_rotary_embedding()


class Extension(_Base):  # type: ignore[misc]
    _rollq_patcher: Patcher | None = None

    def rollq_moe_layers(self) -> list[int]:
        from vllm.model_executor.layers.fused_moe.layer import MoERunner

        # A layer that is no `MoERunner` reports its experts through a `capture_fn`.
        routers = (m for m in self.get_model().modules() if isinstance(m, MoERunner) or hasattr(m, "capture_fn"))
        return sorted({int(router.layer_id) for router in routers if hasattr(router, "layer_id")})

    def rollq_prepare(self, folder: str) -> None:
        layout = self._rollq_layout = starting_layout(Path(folder), self.vllm_config.model_config)
        self._rollq_receivers = {True: Receiver(self, layout), False: BucketReceiver(self, layout)}
        watch = getattr(self.get_model(), "rollq_load_watch", None)
        self._rollq_placement = watch and watch.placement()

    def rollq_unrounded(self) -> list[str] | None:
        """The kinds of tensor that a trainer must not round, under both their names. None if no load has shown them."""
        names = getattr(getattr(self.get_model(), "rollq_load_watch", None), "unrounded", None)
        keys = self._rollq_layout.keys
        return None if names is None else [*{kind_of(one) for name in names for one in (name, keys.get(name, name))}]

    def rollq_hide_from_draws(self, tokens: list[int]) -> bool:
        """Returns whether that could be done. In a pipeline, only the last rank may have a sampler."""
        sampler = getattr(self.model_runner, "sampler", None)
        return sampler is None or rank_patches.hide_from_draws(sampler, torch.tensor(tokens, device=self.device))

    def rollq_permutes_qk(self) -> bool:
        return any(hasattr(module, "permute_qk_weight_for_rotary") for module in self.get_model().modules())

    def rollq_sees(self, folder: str) -> bool:
        return os.path.isdir(folder)

    def rollq_load(self, folder: str) -> Outcome:
        stored = {}

        def tensors() -> Iterator[Item]:
            for name, tensor in read_files(Path(folder)):
                stored[name] = tensor.dtype, tuple(tensor.shape)
                yield name, tensor

        self._rollq_patcher = self._rollq_placement and Patcher(self._rollq_placement, self._rollq_layout, stored)
        return reload(self, self._rollq_layout, tensors(), in_memory=False)

    def rollq_prepare_deltas(self, files: list[str] | None) -> str | None:
        """With `files` it begins, and without it only looks. It answers as `Patcher.outcome` does."""
        if (patcher := self._rollq_patcher) is None:
            return "its model is quantised, or has a load format of its own"
        if files is not None:
            patcher.begin([*map(Path, files)])
        return patcher.outcome()

    def rollq_apply_deltas(self) -> Outcome:
        assert self._rollq_patcher is not None
        try:
            self._rollq_patcher.apply()
        except Exception as error:
            return {"error": describe(error), "touched": True}
        return {"error": None, "touched": True}

    def rollq_unused_lora_modules(self, name: str, adapter_id: int, path: str) -> list[str]:
        """vLLM passes over the parts of an adapter that match none of its layers."""
        # A step of other adapters' requests may have evicted this one since it was added.
        self.add_lora(LoRARequest(lora_name=name, lora_int_id=adapter_id, lora_path=path))
        lora_manager = self.model_runner.lora_manager._adapter_manager
        lora = lora_manager.get_adapter(adapter_id)
        used = {id(lora_manager._get_lora_layer_weights(lora, name)) for name in lora_manager.modules}
        return [name for name, weights in lora.loras.items() if id(weights) not in used]

    def rollq_follow_trainer(self, is_native: bool, name: str, info: str = "null") -> Outcome:
        return self._rollq_receivers[is_native].follow(name, msgspec.json.decode(info))

    def rollq_end_update(self, is_native: bool, failure: str | None) -> Outcome:
        return self._rollq_receivers[is_native].end(failure)
