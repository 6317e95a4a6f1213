"""The model that transformers loads from a worker's source, and prompts to try it on."""

from pathlib import Path
from typing import Any

import torch
import transformers

from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe

_FILLER_TOKENS = 280
_FILLER = "A ferry leaves the harbour at nine and takes {} minutes to cross. "
# A model that is sure of its next token gives nearly the same logprob under any weights, so these leave it unsure.
_OPENINGS = (
    "\n\nHere is a strange story about something else. Last week, a",
    "\n\nTwenty unrelated words, picked at random: velvet, orbit,",
)


def load_reference(source: str, dtype: str, *, trust_remote_code: bool) -> tuple[Any, list[list[int]]]:
    """Load the model on the CPU, because the worker has the GPUs. This blocks."""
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
    filler = tokenizer("".join(map(_FILLER.format, range(40))))["input_ids"][:_FILLER_TOKENS]
    return model, [filler + tokenizer.encode(opening, add_special_tokens=False) for opening in _OPENINGS]
