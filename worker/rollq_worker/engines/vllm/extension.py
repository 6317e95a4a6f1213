"""Methods that vLLM mixes into each of its worker processes, to be called by collective RPC.

They return their errors, because an exception on one rank leaves vLLM's RPC queues out of step.
"""

import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from safetensors import safe_open
from vllm.platforms import current_platform

from rollq_schemas.control import Transfer
from rollq_schemas.text import describe
from rollq_schemas.transfer import Receiver, dtype_name
from rollq_worker.engines.vllm.launch import USER_EXTENSION
from rollq_worker.tensors import Inventory, Tensor, shard_files

Outcome = dict[str, Any]

# vLLM takes one extension class, so the operator's own becomes this one's base.
_Base: Any = pkgutil.resolve_name(name) if (name := os.environ.get(USER_EXTENSION)) else object

if current_platform.is_cpu():
    from rollq_worker.engines.vllm import cpu

    cpu.keep_plain_weights()
    cpu.repair_adapters()


class Extension(_Base):  # type: ignore[misc]
    def rollq_moe_layers(self) -> list[int]:
        from vllm.model_executor.layers.fused_moe.layer import MoERunner

        routers = (module for module in self.get_model().modules() if _is_router(module, MoERunner))
        return sorted({int(router.layer_id) for router in routers})

    def rollq_load(self, folder: str, reference: str) -> Outcome:
        return _reload(self, _read_files(Path(folder)), _inventory(reference))

    def rollq_receive(self, transfer: str, weights_id: str, worker: str, reference: str, ranks: int) -> Outcome:
        parallel = self.vllm_config.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + self.rank % parallel.world_size
        receiver = None
        try:
            receiver = Receiver(
                msgspec.json.decode(transfer, type=Transfer), weights_id, worker, rank, ranks, self.device
            )
            if (manifest := receiver.plan.manifest) is not None:
                _inventory(reference).check_all((info.name, info.dtype, info.shape) for info in manifest)
        except Exception as error:
            outcome = {"error": describe(error), "touched": False}
        else:
            outcome = _reload(self, receiver.tensors(), _inventory(reference))
        if receiver is not None:
            receiver.close(outcome["error"])  # type: ignore[arg-type]
        return outcome


def _is_router(module: Any, runner_class: type) -> bool:
    return isinstance(module, runner_class) or (hasattr(module, "capture_fn") and hasattr(module, "layer_id"))


def _inventory(reference: str) -> Inventory:
    tensors, tied, layers = msgspec.json.decode(reference, type=tuple[dict[str, Tensor], bool, int])
    return Inventory(tensors, tied=tied, layers=layers)


def _read_files(folder: Path) -> Iterator[tuple[str, Any]]:
    for file in shard_files(folder):
        with safe_open(str(file), framework="pt") as shard:
            for name in shard.keys():  # noqa: SIM118 (it is no dict)
                yield name, shard.get_tensor(name)


def _checked(
    tensors: Iterable[tuple[str, Any]], inventory: Inventory, on_error: Callable[[Exception], None]
) -> Iterator[tuple[str, Any]]:
    # Ending quietly lets vLLM put its layers back together, so the engine lives to load other weights.
    try:
        for name, tensor in tensors:
            for part, index in inventory.accept(name, dtype_name(tensor), tuple(tensor.shape)):
                yield part, tensor[index]
        inventory.check_complete()
    except Exception as error:
        on_error(error)


def _reload(worker: Any, tensors: Iterable[tuple[str, Any]], inventory: Inventory) -> Outcome:
    errors: list[Exception] = []
    try:
        worker.reload_weights(weights_iterator=_checked(tensors, inventory, errors.append))
        if current_platform.is_cpu():
            cpu.repack(worker.get_model())
    except Exception as error:
        return {"error": describe(errors[0] if errors else error), "touched": True, "broken": True}
    return {"error": describe(errors[0]) if errors else None, "touched": True}
