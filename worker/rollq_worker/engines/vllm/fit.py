"""Whether a checkpoint fits the running model. vLLM itself only warns, or says nothing."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from rollq_schemas.weights.files import UNROUNDED_TRAIT
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import read_tensors, weight_files
from rollq_worker.engines.vllm.configs import Configs, read_configs
from rollq_worker.engines.vllm.layout import Layout


def prefer_transformers_files(flags: Any) -> None:
    """Some of Mistral's folders hold the model twice. vLLM would take their own format, which no trainer saves."""
    folder = Path(flags.model)
    if "mistral" in (flags.config_format, flags.load_format) or not any(folder.glob("consolidated*.safetensors")):
        return
    if (folder / "config.json").is_file() and not weight_files(folder)[0].name.startswith("consolidated"):
        flags.model, flags.tokenizer = _without_consolidated(folder).name, flags.tokenizer or flags.model


@cache
def _without_consolidated(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder of links. No flag would do, because without an index vLLM reads every safetensors file that it finds."""
    links = tempfile.TemporaryDirectory(prefix="rollq-model-")
    for file in folder.iterdir():
        if not file.name.startswith("consolidated"):
            Path(links.name, file.name).symlink_to(file.absolute())
    return links


def starting_layout(folder: Path, model_config: Any) -> Layout:
    text_config = model_config.hf_text_config
    layout = Layout(folder, text_config, tied=False)
    # vLLM clears `tie_word_embeddings` for a tied checkpoint that stores its head as well, so both are asked.
    tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    # A multimodal model's text config may say that it is tied when the whole is not.
    has_head = layout.head is not None or any(name.endswith("lm_head.weight") for name in layout.tensors)
    tied = tied or (getattr(text_config, "tie_word_embeddings", False) and not has_head)
    layout.tied = bool(tied or model_config.word_embeddings_untied_by_checkpoint)
    return layout


def unrounded_trait(by_rank: list[list[str] | None], model_config: Any) -> dict[str, str]:
    """Ranks hold different layers and experts. A float32 engine rounds nothing, so it has nothing to exempt."""
    if None in by_rank or model_config.dtype.itemsize > 2:
        return {}
    return {UNROUNDED_TRAIT: " ".join(sorted({kind for kinds in by_rank for kind in kinds or ()}))}


class Reference:
    """The checkpoint that the engine started from."""

    def __init__(self, folder: Path, model_config: Any, has_own_template: bool = False) -> None:
        self.layout = starting_layout(folder, model_config)
        self._configs = Configs(folder, model_config, has_own_template=has_own_template)

    def check_weights(self, folder: Path) -> None:
        tensors = read_tensors(folder)
        if not tensors:
            raise Refused(f"{folder} has no safetensors files; save the model with save_pretrained")
        self.layout.check(((name, tensor.dtype, tensor.shape) for name, tensor in tensors), in_memory=False)
        self._configs.check(read_configs(folder))

    def check_adapter(self, folder: Path) -> None:
        self._configs.check_adapter(read_configs(folder))
