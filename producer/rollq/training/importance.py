"""How far the trainer's logprobs are from the rollouts', and the importance ratios that correct for it."""

import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollq.training.collate import Tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class LogprobGap:
    """Arrays of the kind and the shape of the trainer's logprobs. Torch tensors keep their gradient."""

    mask: Any
    """True for sampled tokens."""
    gap: Any
    """The trainer's logprob less the rollout's, and 0 outside the mask."""
    ratio: Any
    """The importance ratio of each token, and 1 outside the mask."""
    sequence_ratio: Any
    """For each sequence, the product of its tokens' ratios."""
    metrics: dict[str, float]


def logprob_gap(batch: Tensors, logprobs: Any) -> LogprobGap:
    """Compare the trainer's `logprobs` of the batch's tokens with those that the rollouts were sampled with.

    `logprobs` covers the last columns of the batch: all of them, all but the first as `logits[:, :-1]` gives them, or
    the last `response_width`.
    """
    torch = sys.modules.get("torch")
    arrays: Any = torch if torch is not None and isinstance(logprobs, torch.Tensor) else np
    logprobs = np.asarray(logprobs) if arrays is np else logprobs

    def like_logprobs(array: Any) -> Any:
        if arrays is np:
            return np.asarray(array.cpu() if hasattr(array, "cpu") else array)
        return arrays.as_tensor(array, device=logprobs.device)

    sampled, (rows, columns) = like_logprobs(batch.loss_mask), batch.loss_mask.shape
    if logprobs.ndim != 2 or logprobs.shape[0] != rows or not 0 < logprobs.shape[1] <= columns:
        raise ValueError(
            f"logprobs has the shape {tuple(logprobs.shape)}; give one for each token, as ({rows}, {columns - 1})"
        )
    skipped = columns - logprobs.shape[1]
    if sampled[:, :skipped].any():
        raise ValueError(f"logprobs covers the last {logprobs.shape[1]} columns, and sampled tokens lie before those")
    mask = sampled[:, skipped:]
    # The rollouts' logprobs are float32, so the difference is too, even for a trainer in bfloat16.
    gap = arrays.where(mask, logprobs - like_logprobs(batch.logprobs)[:, skipped:], 0)
    ratio = arrays.exp(gap)
    if len(batch.offsets) - 1 == rows:
        sums = gap.sum(1)
    else:
        ends = [max(0, offset - skipped) for offset in batch.offsets.tolist()]
        sums = arrays.stack([gap[0, start:end].sum() for start, end in itertools.pairwise(ends)])
    values = gap[mask] if arrays is np else gap[mask].detach().cpu().numpy()
    return LogprobGap(mask=mask, gap=gap, ratio=ratio, sequence_ratio=arrays.exp(sums), metrics=_metrics(values))


def _metrics(gaps: Any) -> dict[str, float]:
    gaps = gaps.astype(np.float64)
    ratios = np.exp(gaps)
    figures = {
        "gap/mean": np.abs(gaps).mean(),
        "gap/max": np.abs(gaps).max(),
        # This is the k3 estimate of KL(rollout || trainer), which is never negative.
        "gap/kl": (np.expm1(gaps) - gaps).mean(),
        "ratio/min": ratios.min(),
        "ratio/max": ratios.max(),
        "ratio/effective_sample_size": ratios.mean() ** 2 / (ratios**2).mean(),
    }
    return {f"rollq/{name}": float(value) for name, value in figures.items()}
