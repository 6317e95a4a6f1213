"""What transformers makes of a rollout's tokens, beside what the rollout says."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rollq_schemas.results import Result, Rollout, Span

_ROUTING_MODULE = re.compile(r"(?:.*\.)?layers\.(\d+)\..*\b(experts|gate|router)")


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
