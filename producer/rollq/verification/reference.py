"""The model that transformers loads from a worker's source, and prompts to try it on."""

from pathlib import Path
from typing import Any

import torch
import transformers

from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe

_PROMPT_TOKENS = 300
_TEXTS = (
    "A ferry leaves the harbour at nine and takes {0} minutes to cross. If it waits {1} minutes, when is it back? ",
    "def step_{0}(total, items):\n    for item in items[{1}:]:\n        total += item * {0}\n    return total\n\n",
)


def load_reference(source: str, dtype: str, *, trust_remote_code: bool) -> tuple[Any, list[list[int]]]:
    """On the CPU, because the worker has the GPUs. Blocks."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, _, revision = (source, "", "") if Path(source).is_dir() else source.partition("@")
    options = {"revision": revision or None, "trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        model_class = transformers.AutoModelForCausalLM if named is None or trust_remote_code else named
        model = model_class.from_pretrained(name, dtype=getattr(torch, dtype), **options).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:
        raise RollqError(
            f"transformers cannot load {source}, so there is nothing to compare ({describe(error)})"
        ) from error
    if not model.can_generate() or config.is_encoder_decoder:
        raise RollqError(f"{source} does not generate from prompts, so it makes no rollouts to verify")
    texts = ("".join(text.format(7 * at + 5, at % 9 + 2) for at in range(24)) for text in _TEXTS)
    return model, [tokenizer(text)["input_ids"][:_PROMPT_TOKENS] for text in texts]
