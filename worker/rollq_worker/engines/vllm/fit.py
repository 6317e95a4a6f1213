"""Whether a checkpoint fits the running model. vLLM itself only warns, or says nothing."""

from pathlib import Path
from typing import Any

from vllm.transformers_utils.config import get_config

from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import read_tensors
from rollq_worker.engines.vllm.layout import Layout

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
)


def _behaviour(folder: Path) -> dict[str, Any] | None:
    try:
        config = get_config(str(folder), trust_remote_code=False).get_text_config()
    except Exception:
        return None  # The folder has no config, or one that needs code of its own.
    return {name: getattr(config, name, None) for name in _BEHAVIOUR}


def starting_layout(folder: Path, model_config: Any) -> Layout:
    # vLLM clears `tie_word_embeddings` for a tied checkpoint that stores its head as well, so both are asked.
    tied = (
        getattr(model_config.hf_text_config, "tie_word_embeddings", False)
        or model_config.word_embeddings_untied_by_checkpoint
    )
    tied = tied or getattr(model_config.hf_config, "tie_word_embeddings", False)
    return Layout(folder, model_config.hf_text_config, tied=bool(tied))


class Reference:
    """The checkpoint that the engine started from."""

    def __init__(self, folder: Path, model_config: Any) -> None:
        self.layout = starting_layout(folder, model_config)
        self._behaviour = _behaviour(folder)

    def check_weights(self, folder: Path) -> None:
        tensors = read_tensors(folder)
        if not tensors:
            raise Refused(f"{folder} has no safetensors files; save the model with save_pretrained")
        self.layout.check(((name, tensor.dtype, tensor.shape) for name, tensor in tensors), in_memory=False)
        if self._behaviour and (theirs := _behaviour(folder)):
            for name, value in theirs.items():
                if value != self._behaviour[name]:
                    raise Refused(
                        f"its config has {name} = {value}, and the running model's {self._behaviour[name]}; "
                        "an update changes only weights, so start workers on a new queue"
                    )
