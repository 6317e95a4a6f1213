"""Methods that vLLM mixes into the process of each rank, to be called by collective RPC.

Weights come from files, from rollq's transfer or from vLLM's own, and all three end in `reload`. The methods return
their errors, because an exception on one rank leaves vLLM's RPC queues out of step.
"""

import os
import pkgutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from rollq_schemas.control import Transfer
from rollq_schemas.text import describe
from rollq_schemas.weights import kind_of
from rollq_schemas.weights.tensors import dtype_name
from rollq_schemas.weights.transfer import Receiver
from rollq_worker.engines.base import Refused
from rollq_worker.engines.vllm import patches
from rollq_worker.engines.vllm.configs import Configs
from rollq_worker.engines.vllm.flags import USER_EXTENSION
from rollq_worker.engines.vllm.launch import report_the_first_error
from rollq_worker.engines.vllm.layout import read_files, starting_layout
from rollq_worker.engines.vllm.receiving import NativeUpdate
from rollq_worker.engines.vllm.reloading import LoadWatch, Outcome, reload

# vLLM takes one extension class, so the operator's own becomes this one's base.
_Base: Any = pkgutil.resolve_name(name) if (name := os.environ.get(USER_EXTENSION)) else object

# vLLM imports this module before it builds the model.
report_the_first_error()
patches.watch_loads(LoadWatch)
if current_platform.is_cpu():
    patches.keep_plain_cpu_weights()
    patches.repair_cpu_adapters()
    patches.repair_cpu_rotary_embedding()


class Extension(_Base):  # type: ignore[misc]
    _rollq_update: NativeUpdate | None = None

    def rollq_moe_layers(self) -> list[int]:
        from vllm.model_executor.layers.fused_moe.layer import MoERunner

        # A layer that is no `MoERunner` reports its experts through a `capture_fn`.
        routers = (m for m in self.get_model().modules() if isinstance(m, MoERunner) or hasattr(m, "capture_fn"))
        return sorted({int(router.layer_id) for router in routers if hasattr(router, "layer_id")})

    def rollq_prepare(self, folder: str) -> None:
        self._rollq_layout = starting_layout(Path(folder), self.vllm_config.model_config)
        self._rollq_configs = Configs(Path(folder), self.vllm_config.model_config)

    def rollq_unrounded(self) -> list[str] | None:
        """The kinds of tensor that a trainer must not round, under both their names. None if no load has shown them."""
        names = getattr(getattr(self.get_model(), "rollq_load_watch", None), "unrounded", None)
        keys = self._rollq_layout.keys
        return None if names is None else [*{kind_of(one) for name in names for one in (name, keys.get(name, name))}]

    def rollq_hide_from_draws(self, tokens: list[int]) -> bool:
        """Returns whether that could be done. In a pipeline, only the last rank may have a sampler."""
        sampler = getattr(self.model_runner, "sampler", None)
        return sampler is None or patches.hide_from_draws(sampler, torch.tensor(tokens, device=self.device))

    def rollq_permutes_qk(self) -> bool:
        return any(hasattr(module, "permute_qk_weight_for_rotary") for module in self.get_model().modules())

    def rollq_load(self, folder: str) -> Outcome:
        return reload(self, self._rollq_layout, read_files(Path(folder)), in_memory=False)

    def rollq_unused_lora_modules(self, name: str, adapter_id: int, path: str) -> list[str]:
        """vLLM passes over the parts of an adapter that match none of its layers."""
        # A step of other adapters' requests may have evicted this one since it was added.
        self.add_lora(LoRARequest(lora_name=name, lora_int_id=adapter_id, lora_path=path))
        lora_manager = self.model_runner.lora_manager._adapter_manager
        lora = lora_manager.get_adapter(adapter_id)
        used = {id(lora_manager._get_lora_layer_weights(lora, name)) for name in lora_manager.modules}
        return [name for name, weights in lora.loras.items() if id(weights) not in used]

    def rollq_receive(self, transfer: str, weights_id: str, worker: str, ranks: int, stop_file: str) -> Outcome:
        """No other call gets through during this one, so it is called off by creating `stop_file`."""
        decoded = msgspec.json.decode(transfer, type=Transfer)
        receiver = Receiver(decoded, weights_id, worker, self._rollq_rank(), ranks, self.device, Path(stop_file).exists)
        try:
            self._rollq_check(receiver)
        except Exception as error:
            outcome: Outcome = {"error": describe(error)}
        else:
            outcome = reload(self, self._rollq_layout, receiver.tensors(), in_memory=True)
        receiver.close(outcome["error"])
        return outcome | {"bytes": receiver.bytes}

    def _rollq_check(self, receiver: Receiver) -> None:
        check_tensors = partial(self._rollq_layout.check, in_memory=True)
        if (plan := receiver.greet()).manifest is not None:
            check_tensors((info.name, info.dtype, info.shape) for info in plan.manifest)
        try:
            self._rollq_configs.check(plan.configs)
        except Refused:
            if plan.manifest is None:
                # As for a checkpoint, a tensor that does not fit is named first, since that says more.
                check_tensors((name, dtype_name(one.dtype), tuple(one.shape)) for name, one in receiver.tensors())
            raise

    def rollq_join_trainer(self, init_info: str) -> Outcome:
        return self._rollq_try(lambda: self.init_weight_transfer_engine(msgspec.json.decode(init_info)))

    def rollq_begin_update(self) -> Outcome:
        self._rollq_update = self._rollq_update or NativeUpdate(self, self._rollq_layout)
        return self._rollq_try(self._rollq_update.begin)

    def rollq_take_update(self, update_info: str, first_rank: int) -> Outcome:
        """A list has an entry for each rank of the whole group."""
        info, rank = msgspec.json.decode(update_info), first_rank + self._rollq_rank()
        update = self._rollq_update
        assert update is not None
        return self._rollq_try(lambda: update.take(info[rank] if isinstance(info, list) else info))

    def rollq_end_update(self, failure: str | None) -> Outcome:
        if (update := self._rollq_update) is None or not update.is_under_way:
            return {"error": failure}
        with set_current_vllm_config(self.vllm_config):
            return update.end(failure)

    def _rollq_try(self, step: Callable[[], None]) -> Outcome:
        try:
            with set_current_vllm_config(self.vllm_config):
                step()
        except Exception as error:
            return {"error": describe(error)}
        return {"error": None}

    def _rollq_rank(self) -> int:
        parallel = self.vllm_config.parallel_config
        return int(parallel.data_parallel_index * parallel.world_size + self.rank % parallel.world_size)
