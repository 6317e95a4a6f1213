"""Takes each family through 50 deltas in place, and compares vLLM's checksums with those of a fresh load.

It builds only the models, and no engines, so one process does for all families. With `RANK` set, it is one of several.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401 (it lets vLLM do without an accelerator)
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests
from vllm.v1.worker.workspace import init_workspace_manager

from rollq_worker.engines.vllm.extension import Extension
from rollq_worker.engines.vllm.rank_patches import tensors_of

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Rank(Extension):
    device = torch.device("cpu")

    def __init__(self, start):
        options = {"enforce_eager": True, "max_model_len": 1024, "limit_mm_per_prompt": {"video": 0}}
        self.vllm_config = config = EngineArgs(
            str(start), dtype="bfloat16", tensor_parallel_size=RANKS, **options
        ).create_engine_config()
        with set_current_vllm_config(config):
            self.model = get_model(vllm_config=config)
        self.rollq_prepare(start)

    def get_model(self):
        return self.model

    def reload_weights(self, weights_iterator):
        with set_current_vllm_config(self.vllm_config):
            reload_weights_from_iterator(self.vllm_config, self.model, weights_iterator, True)

    def take(self, deltas):
        """Returns why that needs a reload, if it does."""
        reason = self.rollq_prepare_deltas(deltas)
        while reason is None:
            time.sleep(0.001)
            reason = self.rollq_prepare_deltas(None)
        return reason or self.rollq_apply_deltas()["error"]

    def checksums(self):
        """vLLM's own cover the parameters, and a model may also keep weights in plain attributes."""
        others = torch.nn.Module()
        for path, module in self.model.named_modules():
            for name, tensor in tensors_of(module):
                if tensor.is_floating_point() and name.startswith("W_"):
                    others.register_parameter(f"{path}.{name}".replace(".", "/"), torch.nn.Parameter(tensor))
        return compute_tensor_digests(self.model) | compute_tensor_digests(others)


def compare(folder):
    """The folder has the checkpoints `start`, `whole` and `last`, and the deltas between the last two."""
    rank, deltas = Rank(folder / "start"), sorted(folder.glob("*.delta"))
    assert rank.rollq_load(folder / "whole")["error"] is None
    before = rank.checksums()
    # A worker that has fallen behind takes several at once.
    for some in (deltas[:5], *([one] for one in deltas[5:])):
        if reason := rank.take(some):
            return {"reason": reason}
    found, fresh = rank.checksums(), Rank(folder / "last").checksums()
    return {
        "differing": [name for name in fresh | found if found.get(name) != fresh.get(name)],
        "changed": sum(found[name] != before[name] for name in found) / len(found),
    }


if __name__ == "__main__":
    OUTPUT, *folders = map(Path, sys.argv[1:])
    # Without a model, vLLM makes the groups that any family needs.
    with set_current_vllm_config(VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=RANKS))):
        init_distributed_environment(RANKS, RANK, f"file://{OUTPUT}/rendezvous", RANK, "gloo")
        ensure_model_parallel_initialized(RANKS, 1)
    init_workspace_manager(torch.device("cpu"))
    (OUTPUT / f"rank{RANK}.json").write_text(json.dumps({folder.name: compare(folder) for folder in folders}))
