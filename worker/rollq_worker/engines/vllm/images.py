"""Images inside vLLM: what it was shown, where that stands among the tokens, and the tokens that only stand for it.

vLLM expands an image's placeholder and notes its place once, as it renders a prompt. `placed` finds those runs of
placeholders again in other tokens. So a turn can keep the tokens that were sampled before it, and a job of token ids
can have images, whatever the model.
"""

import asyncio
import dataclasses
import io
import logging
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import vllm
from PIL import ExifTags, Image
from vllm.platforms import current_platform
from vllm.utils.cache import LRUCache

from rollq_schemas.codec.images import as_png, image_digest
from rollq_schemas.limits import release_of
from rollq_schemas.results import Tokens
from rollq_worker.engines.base import NOTHING_SHOWN, Placeholders, Shown
from rollq_worker.engines.vllm import patches

log = logging.getLogger("rollq")

# Under this key, the engine's input keeps the prompt that it was made from.
_SOURCE = "rollq_source"
# A model's config names its tokens in these ways. A trainer puts an encoder's output in the place of the first kind,
# and some look for an image after each one of the second.
_PLACEHOLDER = re.compile(r"(image|video|audio|img_context|media_placeholder)_token_(id|index)")
_OPENING = re.compile(r"(vision_start|image_start|video_start|boi)_token_(id|index)")
# Each turn of an episode shows all earlier images again, and writing a screenshot as PNG takes a tenth of a second.
_CONVERTED_BYTES = 256 * 1024 * 1024
_MISFIT = (
    "its token ids do not have the placeholders that this worker makes of its images; give the images and the "
    "mm_processor_kwargs of the result that the ids come from, and use a model with the same image processor"
)


class Images:
    def __init__(self, llm: Any, flags: Any) -> None:
        renderer, model_config = llm.renderer, llm.model_config
        takes_media = renderer.mm_processor is not None and not model_config.is_encoder_decoder
        self._stand_ins = _tokens_named(_PLACEHOLDER, model_config) if takes_media else []
        tokens = sorted({*self._stand_ins, *_tokens_named(_OPENING, model_config)}) if takes_media else []
        self.placeholders = Placeholders(tuple(tokens))
        # Speculative decoding draws in other ways. Raw logprobs come before any blocking, and allow a fused draw.
        self._can_hide = llm.vllm_config.speculative_config is None and flags.logprobs_mode == "processed_logprobs"
        self._names = {token: renderer.tokenizer.decode([token]) for token in tokens if renderer.tokenizer}
        self._takes_biases = llm.vllm_config.speculative_config is None or release_of(vllm.__version__) >= (0, 35)
        self.options: dict[str, Any] = flags.mm_processor_kwargs or {}
        """Those that the worker gives its processor."""
        self._converted = LRUCache(_CONVERTED_BYTES, getsizeof=len)
        self._thread = ThreadPoolExecutor(1, "rollq-images")
        if takes_media and model_config.is_mm_prefix_lm and current_platform.is_cpu():
            log.warning("on a CPU, vLLM reads this model's images causally, and a trainer will not; use a GPU to train")
        if takes_media:
            patches.around_each_prompt(renderer, _with_its_source)

    async def hide_placeholders(self, on_all_ranks: Callable[..., Awaitable[list[Any]]]) -> None:
        if (tokens := self.placeholders.tokens) and self._can_hide:
            self.placeholders = Placeholders(tokens, all(await on_all_ranks("rollq_hide_from_draws", list(tokens))))

    def block(self, params: Any) -> tuple[int, ...]:
        """Returns the placeholders that it had to take out of this request's distribution."""
        if (blocked := self.placeholders.blocked_under(params)) and self._takes_biases:
            params.logit_bias = (params.logit_bias or {}) | dict.fromkeys(blocked, float("-inf"))
        elif blocked:
            params.bad_words = [*(params.bad_words or ()), *self._names.values()]
        return blocked

    def check(self, tokens: Any, inputs: Any) -> None:
        """Raises `ValueError` for a placeholder that stands for nothing, since no trainer could take that row."""
        if not self._stand_ins:
            return
        is_stray = np.isin(tokens, self._stand_ins)
        for places in inputs.get("mm_placeholders", {}).values():
            for place in places:
                is_stray[place.offset : place.offset + place.length] = False
        if is_stray.any():
            name = self._names.get(token := int(tokens[is_stray.argmax()]), token)
            raise ValueError(
                f"the prompt has the model's placeholder {name} with no image for it; take it out of the text, or "
                "give a job of token ids its `images`"
            )

    async def shown(self, inputs: Any) -> Shown:
        if inputs.get("type") != "multimodal":
            return NOTHING_SHOWN
        source, others = inputs.get(_SOURCE, {}), {kind for kind, at in inputs["mm_placeholders"].items() if at}
        images = source.get("multi_modal_data", {}).get("image")
        # An image may also come as an embedding, or as a name in vLLM's cache.
        if not isinstance(images, list) or not all(hasattr(image, "original_bytes") for image in images):
            return Shown([], {}, sorted("image features" if kind == "image" else kind for kind in others))
        files = await asyncio.get_running_loop().run_in_executor(self._thread, list, map(self._file_of, images))
        return Shown(files, self.options | (source.get("mm_processor_kwargs") or {}), sorted(others - {"image"}))

    def _file_of(self, image: Any) -> bytes:
        """vLLM turns an image upright and puts a background behind it. The file must hold the outcome."""
        file, pixels = bytes(image.original_bytes), image.media
        with Image.open(io.BytesIO(file)) as opened:
            if opened.mode == "RGB" and _orientation(opened) == 1:
                return file
        if (key := (image_digest(file), repr(image.io_config))) not in self._converted:
            is_tensor = not isinstance(pixels, Image.Image)
            self._converted[key] = as_png(Image.fromarray(pixels.permute(1, 2, 0).numpy()) if is_tensor else pixels)
        return bytes(self._converted[key])


def placed(inputs: Any, tokens: Tokens) -> dict[str, Any]:
    """The engine's input for other tokens, which have the same images in the same order. Raises `ValueError`."""
    kept = ("type", "cache_salt", "arrival_time", "mm_kwargs", "mm_hashes", "skip_mm_cache")
    moved = {name: inputs[name] for name in kept if name in inputs} | {"prompt_token_ids": tokens.tolist()}
    if inputs.get("type") != "multimodal":
        return moved
    rendered, places, end = np.array(inputs["prompt_token_ids"]), [], 0
    for place in inputs["mm_placeholders"]["image"]:
        # The text around the image's own tokens may be tokenised together with its neighbours.
        own = np.arange(place.length) if place.is_embed is None else np.flatnonzero(place.is_embed)
        run = rendered[place.offset + own[0] : place.offset + own[-1] + 1]
        start = end + int(np.argmax(tokens[end:] == run[0])) if end < len(tokens) else end
        offset, end = start - int(own[0]), start + len(run)
        fits = np.array_equal(tokens[start:end], run) and 0 <= offset <= len(tokens) - place.length
        if not fits or (run[0] in tokens[end : end + 1]) != (run[0] in rendered[place.offset + own[-1] + 1 :][:1]):
            raise ValueError(_MISFIT)
        places.append(dataclasses.replace(place, offset=offset))
    return moved | {"mm_placeholders": {"image": places}}


async def _with_its_source(prompt: Any, process: Callable[[], Any]) -> Any:
    if not prompt.get("multi_modal_data"):
        return await process()
    try:
        return await process() | {_SOURCE: prompt}
    except Exception as error:
        # Older releases take this for a fault of their own and answer 500, so the job would be tried again.
        if not re.search("prompt (replacement|placeholders|updates)", str(error)):
            raise
        raise ValueError("the chat template marks no place for one of the images; put it in a user's message") from None


def _tokens_named(pattern: re.Pattern[str], model_config: Any) -> list[int]:
    config = model_config.hf_config
    fields = config.to_dict() | getattr(config, "thinker_config", config).to_dict()
    found = {token for name, token in fields.items() if pattern.fullmatch(name) and isinstance(token, int)}
    return sorted(token for token in found if 0 <= token < model_config.get_vocab_size())


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:
        # vLLM passes over EXIF data that is damaged, and a trainer's library may not.
        return None
