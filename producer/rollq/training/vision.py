"""A batch's images as a vision model's inputs, from its processor in transformers.

The token ids stay those that the engine read. The processor gives the pixels, and says how many placeholders it would
have made for each image. If that is not what the engine made, the two see different images.
"""

import io
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollq.episodes.rows import Branch
from rollq.episodes.sequences import Row
from rollq_schemas.errors import RollqError
from rollq_schemas.results import Result, Rollout

# Processors refuse or enlarge an image that is smaller than their patches.
_BLANK_SIZE = (64, 64)


def image_inputs(rows: list[Row], input_ids: NDArray[np.int64], processor: Any) -> dict[str, Any]:
    """The model's arguments for the images of `rows`, whose tokens are `input_ids`, as torch tensors."""
    import torch

    known: dict[tuple[bytes, str], Any] = {}
    images = []
    for row in rows:
        options = row.branch.turns[-1].mm_processor_kwargs if row.images else {}
        keys = [(image, repr(options)) for image in row.images]
        known |= {key: _process(processor, key[0], options) for key in set(keys) - known.keys()}
        images += (own := [known[key] for key in keys])
        _check_placeholders(row, [image["input_ids"][0].numpy() for image in own], processor)
    inputs = {}
    for name in images[0] if images else ():
        if name in ("mm_token_type_ids", "token_type_ids"):
            # Some tokenizers add zeros under this name, which are not for the model.
            if images[0][name].any():
                inputs[name] = torch.from_numpy(_token_types(processor, input_ids))
        elif name not in ("input_ids", "attention_mask"):
            if name.endswith("token_type_ids"):
                raise RollqError(f"this model needs {name} for each token, which rollq cannot make from its images")
            inputs[name] = _joined([torch.as_tensor(image[name]) for image in images])
    return inputs


def blank_image(processor: Any) -> Branch:
    """A sequence that holds one small image, and no sampled token."""
    from PIL import Image

    Image.new("RGB", _BLANK_SIZE).save(file := io.BytesIO(), "PNG")
    ids = _process(processor, file.getvalue(), {})["input_ids"][0].numpy().astype(np.int32)
    nothing = Rollout(token_ids=ids[:0], logprobs=np.zeros(0, np.float32))
    return Branch.of(Result(id="", status="done", prompt_ids=ids, images=[file.getvalue()]), nothing)


def _process(processor: Any, file: bytes, options: dict[str, Any]) -> Any:
    from PIL import Image

    if not hasattr(processor, "image_processor") or getattr(processor, "image_token", None) is None:
        raise TypeError(f"{type(processor).__name__} cannot place images; pass AutoProcessor.from_pretrained(MODEL)")
    image, text = Image.open(io.BytesIO(file)).convert("RGB"), str(processor.image_token)
    return processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt", **options)


def _token_types(processor: Any, token_ids: NDArray[Any]) -> NDArray[np.int64]:
    """0 for text, 1 for an image's placeholders, and higher numbers for those of other media."""
    return np.array(processor.create_mm_token_type_ids(token_ids), np.int64)


def _check_placeholders(row: Row, expansions: list[NDArray[Any]], processor: Any) -> None:
    if not hasattr(processor, "create_mm_token_type_ids") and not expansions:
        # `AutoProcessor` gives a text model's tokenizer.
        return
    found = _runs(processor, row.branch.token_ids)
    expected = [run for ids in expansions for run in _runs(processor, ids)]
    # The runs of two images become one if nothing stands between them.
    if sum(found) != sum(expected) or not set(accumulate(found)) <= set(accumulate(expected)):
        raise RollqError(
            f"{row.name} has runs of {found} placeholders, but the processor makes {expected} for its "
            f"{len(expansions)} images; use the processor of the workers' model, with its saved settings"
        )


def _runs(processor: Any, token_ids: NDArray[Any]) -> list[int]:
    """The length of each run of placeholders."""
    is_placeholder = _token_types(processor, token_ids[None])[0] > 0
    edges = np.flatnonzero(np.diff(is_placeholder, prepend=False, append=False))
    return [int(length) for length in edges[1::2] - edges[::2]]


def _joined(parts: Sequence[Any]) -> Any:
    """Images with different numbers of tiles are padded with zeros, as their processors do in a batch."""
    import torch

    shape = np.max([part.shape for part in parts], axis=0)[1:]
    joined, start = torch.zeros(sum(map(len, parts)), *shape.tolist(), dtype=parts[0].dtype), 0
    for part in parts:
        joined[start : start + len(part)][tuple(map(slice, part.shape))] = part
        start += len(part)
    return joined
