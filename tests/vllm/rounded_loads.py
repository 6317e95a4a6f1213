"""Loads each family into vLLM's bfloat16 model, from float32 tensors and from those that a trainer has rounded.

It builds only the models, and no engines, so one process does for all families. A load that breaks off comes first.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401 (it lets vLLM do without an accelerator)
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.v1.worker.workspace import init_workspace_manager

from rollq.weights.export import Rounding, config_files
from rollq.weights.sending import buckets
from rollq.weights.tensors import TensorSource
from rollq_worker.engines.vllm.configs import Configs
from rollq_worker.engines.vllm.extension import Extension
from rollq_worker.engines.vllm.reloading import reload
from tests.support.families import make_family, save_as_on_the_hub
from tests.support.training import stored_tensors
from tests.vllm.engine_weights import exact_digests


def as_sent(model, rounding):
    return (item for bucket in buckets(TensorSource(model), 1, rounding) for item in bucket)


def with_the_head_amid_a_layer(tensors):
    """The last shard of a checkpoint may begin with the head, and go on with the rest of a layer's experts."""
    names = sorted(tensors)
    for head in {"lm_head.weight"} & tensors.keys():
        names.remove(head)
        names.insert(1 + next((at for at, name in enumerate(names) if ".experts." in name), 0), head)
    return [(name, tensors[name]) for name in names]


def breaking_off(tensors):
    yield from tensors[: len(tensors) // 2]
    raise OSError("the trainer broke")


def compare(family, folder):
    trained = make_family(family, 0)
    start = save_as_on_the_hub(family, trained, folder / family)
    options = {"dtype": "bfloat16", "enforce_eager": True, "max_model_len": 1024, "limit_mm_per_prompt": {"video": 0}}
    if family == "deepseek-v3" and os.environ.get("VLLM_RELOAD_MODE") == "layerwise":
        # On a CPU with AMX, vLLM would choose an attention kernel that it cannot reload in this mode.
        options["attention_backend"] = "CPU_MLA"
    config = EngineArgs(model=str(start), **options).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        destroy_model_parallel()
        ensure_model_parallel_initialized(1, 1)
        model = get_model(vllm_config=config)
        rank = SimpleNamespace(vllm_config=config, device=torch.device("cpu"), get_model=lambda: model)
        rank.reload_weights = lambda weights_iterator: reload_weights_from_iterator(
            config, model, weights_iterator, True
        )
        Extension.rollq_prepare(rank, start)
        Configs(start, config.model_config).check(config_files(trained, torch.bfloat16))
        fresh, rounding = exact_digests(model), Rounding(torch.bfloat16, frozenset(Extension.rollq_unrounded(rank)))
        stored, differing = with_the_head_amid_a_layer(stored_tensors(trained, rounding)), []
        outcome = reload(rank, rank._rollq_layout, breaking_off(stored), in_memory=False)
        assert "the trainer broke" in outcome["error"] and not outcome.get("broken"), f"{family}: {outcome}"
        for tensors, in_memory in ((stored, False), (as_sent(trained, rounding), True)):
            error = reload(rank, rank._rollq_layout, tensors, in_memory=in_memory)["error"]
            assert error is None, f"{family}: {error}"
            differing += [name for name, digest in exact_digests(model).items() if digest != fresh[name]]
    share = sum(tensor.nbytes for _, tensor in stored) / sum(4 * tensor.numel() for _, tensor in stored)
    return {"differing": differing, "share of the bytes": share, "unrounded": sorted(rounding.unrounded)}


if __name__ == "__main__":
    folder, *families = sys.argv[1:]
    init_workspace_manager(torch.device("cpu"))
    for family in families:
        Path(folder, f"{family}.json").write_text(json.dumps(compare(family, Path(folder))))
