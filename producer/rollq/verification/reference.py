"""The model in transformers that rollouts are compared with: loading it, varying it and measuring against it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from rollq_schemas.errors import RollqError
from rollq_schemas.results import Result, Rollout, Span
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import describe

# Prompts are long so that they fill blocks of the prefix cache, which an update must not leave behind.
_FILLER, _FILLER_TOKENS = "A ferry leaves the harbour at nine and takes {} minutes to cross. ", 280
# A model that is sure of its next token gives nearly the same logprob under any weights, so these leave it unsure.
_OPENINGS = (
    "\n\nHere is a strange story about something else. Last week, a",
    "\n\nTwenty unrelated words, picked at random: velvet, orbit,",
)
# This is a prime, so that the values that a variant changes fall on every row and column.
_STRIDE = 17
_ROUTING_MODULE = re.compile(r"(?:.*\.)?layers\.(\d+)\..*\b(experts|gate|router)")


def load_reference(worker: WorkerStatus, *, trust_remote_code: bool) -> tuple[Any, list[list[int]]]:
    """The worker's model, on the CPU because the worker has the GPUs, and prompts to try it on. This blocks."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    assert worker.engine_config is not None
    (source,), dtype = worker.sources, getattr(torch, str(worker.engine_config.dtype))
    name, _, revision = (source, "", "") if Path(source).is_dir() else source.partition("@")
    options = {"revision": revision or None, "trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        model_class = transformers.AutoModelForCausalLM if named is None or trust_remote_code else named
        model = model_class.from_pretrained(name, dtype=dtype, **options).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:
        problem = f"transformers cannot load {source}, so there is nothing to compare"
        raise RollqError(f"{problem} ({describe(error)})") from error
    if not model.can_generate() or config.is_encoder_decoder:
        raise RollqError(f"{source} does not generate from prompts, so it makes no rollouts to verify")
    filler = tokenizer("".join(map(_FILLER.format, range(40))))["input_ids"][:_FILLER_TOKENS]
    return model, [filler + tokenizer.encode(opening, add_special_tokens=False) for opening in _OPENINGS]


class Variants:
    """One model in memory that stands for many versions of its weights.

    Variant 0 is the model as it came. Each other one halves a different 17th of every tensor's values. Halving is
    exact in floating point, so going from one variant to another needs no second copy of the weights.
    """

    def __init__(self, model: Any) -> None:
        self.model, self._present = model, 0

    def become(self, variant: int) -> Any:
        if variant != self._present:
            self._scale(self._present, 2.0)
            self._scale(variant, 0.5)
            self._present = variant
        return self.model

    def _scale(self, variant: int, factor: float) -> None:
        for tensor in self.model.parameters() if variant else ():
            if tensor.is_floating_point() and tensor.element_size() > 1:
                tensor.data = tensor.data.contiguous()
                tensor.data.view(-1)[variant % _STRIDE :: _STRIDE] *= factor


@contextlib.contextmanager
def with_adapter(base: Any, layers: list[str]) -> Iterator[Any]:
    """A random LoRA adapter, the same each time. It is large enough to stand out from the noise of half precision."""
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=layers, init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = peft.get_peft_model(base, config)
    try:
        yield model.eval()
    finally:
        model.unload()


class Gaps(NamedTuple):
    logprobs: Any
    """The absolute difference for each token."""
    experts: Any
    """For each expert that the rollout names, whether transformers chooses it too."""


@contextlib.contextmanager
def _recording_routes(model: Any, tokens: int) -> Iterator[dict[int, Any]]:
    """The chosen experts by layer: the integer tensor that a router returns, or that the experts are given."""
    routes: dict[int, Any] = {}

    def recorder(layer: int) -> Any:
        def record(_: Any, inputs: tuple[Any, ...], named: dict[str, Any], outputs: Any) -> None:
            for value in (*inputs, *named.values(), *(outputs if isinstance(outputs, tuple) else ())):
                if torch.is_tensor(value) and not value.is_floating_point() and value.shape[-2:-1] == (tokens,):
                    routes[layer] = value.reshape(tokens, -1).numpy()

        return record

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if match := _ROUTING_MODULE.fullmatch(path):
                hooks.enter_context(module.register_forward_hook(recorder(int(match[1])), with_kwargs=True))
        yield routes


def measure(model: Any, result: Result, rollout: Rollout, span: Span) -> Gaps:
    """One span of a rollout that was sampled at temperature 1, against the model of that span's version."""
    prompt = len(result.prompt_ids)
    ids = torch.tensor([[*result.prompt_ids.tolist(), *rollout.token_ids[: span.end].tolist()]])
    with torch.no_grad(), _recording_routes(model, ids.shape[1] - 1) as routes:
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, prompt - 1 + span.start :].float()
    if (mask := rollout.sampling_mask) is not None:
        allowed = torch.zeros_like(logits, dtype=torch.bool)
        for row, at in enumerate(range(span.start, span.end)):
            allowed[row, mask.token_ids[mask.offsets[at] : mask.offsets[at + 1]].tolist()] = True
        logits = logits.masked_fill(~allowed, -torch.inf)
    if result.sampling and result.sampling.blocked_token_ids and result.logprobs_mode != "raw_logprobs":
        logits[:, result.sampling.blocked_token_ids] = -torch.inf
    expected = logits.log_softmax(-1).gather(1, ids[0, prompt + span.start :, None])[:, 0].numpy()
    same = [np.empty(0, bool)]
    if rollout.experts is not None and routes:
        # A later turn of an episode leaves out the rows that the earlier turns hold.
        first = result.experts_start
        rows = slice(prompt + span.start - 1 if span.start else first, prompt + span.end - 1)
        for layer in sorted({*routes, *result.moe_layers}):
            named = rollout.experts[rows.start - first : rows.stop - first, layer]
            chosen = routes[layer][rows] if layer in routes else np.full(named.shape, -1)
            same.append((named[:, :, None] == chosen[:, None, :]).any(axis=2).ravel())
    return Gaps(np.abs(expected - rollout.logprobs[span.start : span.end]), np.concatenate(same))
