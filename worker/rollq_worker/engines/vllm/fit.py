"""Whether a checkpoint or an adapter fits the running model. vLLM itself only warns, or says nothing."""

from pathlib import Path
from typing import Any

from vllm.transformers_utils.config import get_config

from rollq_worker.engines.base import Refused
from rollq_worker.tensors import Inventory, read_header, read_json, read_tensors

# These change what a model computes without changing any tensor's shape.
_BEHAVIOUR = (
    "model_type",
    "hidden_act",
    "num_attention_heads",
    "num_key_value_heads",
    "num_hidden_layers",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "rms_norm_eps",
    "rope_parameters",
    "sliding_window",
    "tie_word_embeddings",
)
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


def _behaviour(folder: Path) -> dict[str, Any] | None:
    try:
        config = get_config(str(folder), trust_remote_code=False).get_text_config()
    except Exception:
        return None  # No config, or one that needs code of its own.
    return {name: getattr(config, name, None) for name in _BEHAVIOUR}


class Reference:
    """The checkpoint that the engine started from."""

    def __init__(self, folder: Path, vllm_config: Any) -> None:
        model = vllm_config.model_config
        self.tensors = dict(read_tensors(folder))
        self.tied = bool(getattr(model.hf_text_config, "tie_word_embeddings", False))
        self.layers: int = model.get_total_num_hidden_layers()
        self._behaviour = _behaviour(folder)
        self._lora = vllm_config.lora_config

    def check_weights(self, folder: Path) -> None:
        tensors = read_tensors(folder)
        if not tensors:
            raise Refused(f"{folder} has no safetensors files; save the model with save_pretrained")
        inventory = Inventory(self.tensors, tied=self.tied, layers=self.layers)
        inventory.check_all((name, tensor.dtype, tensor.shape) for name, tensor in tensors)
        if self._behaviour and (theirs := _behaviour(folder)):
            for name, value in theirs.items():
                if value != self._behaviour[name]:
                    raise Refused(
                        f"its config has {name} = {value}, and the running model's {self._behaviour[name]}; "
                        "an update changes only weights, so start workers on a new queue"
                    )

    def check_adapter(self, folder: Path) -> None:
        if self._lora is None:
            raise Refused("this worker has no LoRA support; start it with `-- --enable-lora`")
        file = folder / "adapter_model.safetensors"
        if not file.is_file():
            raise Refused(f"the adapter has no {file.name}; save it with peft's save_pretrained")
        rank = read_json(folder / "adapter_config.json").get("r")
        if not isinstance(rank, int) or rank > self._lora.max_lora_rank:
            raise Refused(
                f"the adapter has rank {rank}, above this worker's --max-lora-rank {self._lora.max_lora_rank}"
            )
        tensors = read_header(file)
        for name, tensor in tensors.items():
            module, found, rest = name.removeprefix("base_model.model.").partition(".lora_")
            self._check_applied(module.removesuffix(".weight").removesuffix(".base_layer"))
            if not found or ".experts" in module:
                continue
            base = self.tensors.get(f"{module}.weight")
            if base is None and not any(key.startswith(f"{module}.") for key in self.tensors):
                raise Refused(f"the adapter changes {module}, which the model does not have")
            side = {"A.weight": 1, "B.weight": 0}.get(rest)
            if base and side is not None and base.dtype[0] in "FB" and tensor.shape[side] != base.shape[side]:
                raise Refused(f"{name} has shape {list(tensor.shape)}, which does not fit {list(base.shape)}")

    def _check_applied(self, module: str) -> None:
        last, targets = module.rpartition(".")[2], self._lora.target_modules
        # vLLM applies these to the wrong rows of prompt logprobs or, in later releases, not at all.
        if last in ("lm_head", "embed_tokens"):
            raise Refused(f"the adapter changes {module}; train it without the embeddings and the output head")
        if targets and not {last, _FUSED.get(last)} & set(targets):
            raise Refused(f"the adapter changes {module}, which this worker's --lora-target-modules leaves out")
