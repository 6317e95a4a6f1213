"""What a model in transformers needs so that each sequence of a batch sees itself alone.

A padded row needs its mask. A packed row must have neither a mask nor a cache, because only then does transformers
look for positions that restart. It builds each layer's own mask from them, with its sliding window, and flash
attention builds none.
"""

import sys
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from rollq.episodes.sequences import FILLER, Contents, Row
from rollq.training.vision import image_inputs
from rollq_schemas.errors import RollqError
from rollq_schemas.limits import release_of

# Many models ignore the bounds of sequences without a word, and which ones do changes with transformers' release. So
# only these are packed, which tests/trainers/test_model_inputs.py proves.
_PACKED_TYPES = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "deepseek_v3", "glm4", "glm4_moe"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma4_text", "gpt_oss", "minimax_m2", "llama4_text", "phi", "phi3"),
    *("granite", "granitemoe", "olmo2", "olmo3", "olmoe", "smollm3", "seed_oss", "exaone4", "ernie4_5", "cohere2"),
    *("nemotron", "starcoder2", "gpt_neox", "gpt2", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
}
# The oldest releases on which that test has passed.
_OLDEST, _OLDEST_FOR = "5.10", {"gpt_oss": "5.27", "llama4_text": "5.27"}
# These give a token a position in time, height and width. They look for restarts in a fourth row before those.
_GRID_POSITIONS = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
# A model that takes one of these gives images their own positions or masks. Gemma's masks go wrong in a packed row.
_IMAGE_MARKS = {"image_grid_thw", "mm_token_type_ids", "token_type_ids"}


@dataclass(frozen=True)
class Layout:
    is_packed: bool = False
    model_type: str | None = None
    images: dict[str, Any] = field(default_factory=dict)
    """The processor's tensors."""
    merge_size: int = 1
    """So many patches, in height and in width, make one token."""

    @classmethod
    def of(cls, rows: list[Row], input_ids: Any, contents: Contents, processor: Any, is_packed: bool) -> Self:
        images = {} if processor is None else image_inputs(rows, input_ids, processor)
        if not hasattr(processor, "image_processor"):
            return cls(is_packed, contents.model_type)
        # For a result that names no type, transformers has named the processor's module after it.
        names = [base.__module__.partition(".processing_")[2] for base in type(processor).__mro__]
        model_type = contents.model_type or next(filter(None, names), None)
        return cls(is_packed, model_type, images, getattr(processor.image_processor, "merge_size", 1))

    @property
    def can_share_rows(self) -> bool:
        if self.model_type in _GRID_POSITIONS:
            return True
        # The simulated engine names no type, and neither does an earlier release's result.
        return self.model_type in (None, *_PACKED_TYPES) and not _IMAGE_MARKS & self.images.keys()


def model_inputs(batch: Any, layout: Layout) -> dict[str, Any]:
    import torch

    input_ids, positions = torch.as_tensor(batch.input_ids), torch.as_tensor(batch.position_ids)
    images = {name: tensor.to(input_ids.device) for name, tensor in layout.images.items()}
    inputs = {"input_ids": input_ids, "use_cache": False, **images}
    # The first sequence of a row sees no other, and what a filler sees does not matter.
    if not layout.is_packed or all(index == FILLER for index in batch.index[1:].tolist()):
        inputs["attention_mask"] = torch.as_tensor(batch.attention_mask)
        # Given the grids, a model works out the positions of its own kind.
        return inputs if "image_grid_thw" in images else inputs | {"position_ids": positions}

    if not layout.can_share_rows:
        model = f"{layout.model_type} with images" if images else layout.model_type
        raise RollqError(f"packed sequences are not sure to stay apart in {model}; use padding='right', or `pack`")
    oldest = _OLDEST_FOR.get(layout.model_type or "", _OLDEST)
    if release_of(getattr(sys.modules.get("transformers"), "__version__", oldest)) < release_of(oldest):
        raise RollqError(f"packed sequences are sure to stay apart only from transformers {oldest}; upgrade it, or pad")
    offsets = batch.offsets.tolist()
    if layout.model_type in _GRID_POSITIONS:
        positions = _grid_positions(offsets, layout).to(input_ids.device)
    bounds, longest = torch.as_tensor(batch.offsets), max(end - start for start, end in pairwise(offsets))
    inputs["position_ids"] = positions
    return inputs | {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def _grid_positions(offsets: list[int], layout: Layout) -> Any:
    """An image's tokens count along its rows and columns, and the text after it goes on from the largest of those."""
    import torch

    positions = torch.cat([torch.arange(end - start) for start, end in pairwise(offsets)]).repeat(4, 1)
    if not layout.images:
        return positions[:, None]
    placeholders, used = layout.images["mm_token_type_ids"][0].nonzero()[:, 0], 0
    for frames, height, width in layout.images["image_grid_thw"].tolist():
        shape = (frames, height // layout.merge_size, width // layout.merge_size)
        grid = torch.cartesian_prod(*map(torch.arange, shape)).T
        start, size = int(placeholders[used]), grid.shape[1]
        end = next(offset for offset in offsets if offset > start)
        positions[1:, start : start + size] = grid + positions[1, start]
        positions[1:, start + size : end] -= size - max(shape)
        used += size
    return positions[:, None]
