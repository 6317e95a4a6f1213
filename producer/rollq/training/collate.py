"""Results as the padded arrays that a trainer's forward pass takes, and that pass's logprobs beside the rollouts'."""

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from rollq.episodes.rows import NOT_SAMPLED, Trajectory, trajectories_of
from rollq.episodes.sequences import Contents, Group, Row, contents_of
from rollq.training.model_inputs import Layout, model_inputs
from rollq_schemas.results import Scores

Padding = Literal["right", "left", "split", "packed"]
_Start = tuple[int, int]
"""The row and column of a sequence's first token."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Tensors:
    """numpy arrays or torch tensors. Those from `input_ids` to `experts_mask` line up token by token."""

    input_ids: Any
    attention_mask: Any
    position_ids: Any
    loss_mask: Any
    """True for sampled tokens, except those that had no alternative."""
    logprobs: Any
    """The logprob of the token in the same column, which the logits one column earlier predict. 0 unless sampled."""
    versions: Any
    """The version of the adapter, or else of the weights, that sampled the token, or -1 if it was not sampled."""
    experts: Any
    """`[rows, columns, layers, top_k]`, or None if the rollouts have none."""
    experts_mask: Any
    """True where the engine routed the token. Elsewhere `experts` holds 0 to top_k - 1."""
    group: Any
    """Per sequence, the index of its result, session, episode or group of episodes."""
    token_count: Any
    """Per sequence, the number of tokens in `loss_mask`."""
    logprob_sum: Any
    """Per sequence, the sum of their logprobs."""
    offsets: Any
    """The running total of the sequences' lengths, from 0: the `cu_seqlens` of a packed batch."""
    response_width: int
    """With `left` or `split` padding, the last so many columns hold every response."""
    stale_cache: Any = None
    """Token by token, true where it was sampled over a KV cache that older weights had built."""
    constrained: Any = None
    """Token by token, true where a grammar or a thinking budget narrowed the choice."""
    episode: Any = None
    """Per sequence, the index of its episode among all that were given. A rollout or a session counts as one."""
    reward: Any = None
    """Per sequence, the reward of its episode or its rollout. It is None if nothing has one."""
    turn: Any = None
    """Token by token, the index of the turn that sampled it, or -1."""
    turn_reward: Any = None
    """Token by token, what `reward_turn` gave the turn that sampled it, or 0."""
    advantage: Any = None
    """Per sequence, its reward less the mean reward of its whole group."""
    index: Any = None
    """Per sequence, its place among all that `collate` makes of the groups, or -1 for a filler."""
    sequence: Any = None
    """Token by token, the place of its sequence in this batch: `reward[sequence]` has a reward for each token."""
    scores: dict[str, Scores] = field(default_factory=dict)
    """Each score's arrays line up with `logprobs`, and are 0 for the tokens that were not sampled."""
    total_loss_tokens: int = 0
    total_sequences: int = 0
    """These two count over all micro-batches of all ranks."""
    _layout: Layout = field(default_factory=Layout, repr=False)

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The arguments of a forward pass in transformers, always as torch tensors."""
        return model_inputs(self, self._layout)

    def to(self, device: Any) -> Self:
        """A copy with torch tensors on `device`. None leaves the arrays as they are."""
        if device is None:
            return self
        import torch

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: Scores(*map(moved, astuple(scores))) for name, scores in value.items()}
            return torch.as_tensor(value, device=device) if isinstance(value, np.ndarray | torch.Tensor) else value

        return replace(self, **{one.name: moved(getattr(self, one.name)) for one in fields(self)})


def collate(
    results: Iterable[Group],
    *,
    pad_id: int,
    padding: Padding = "right",
    widths: tuple[int, int] | None = None,
    processor: Any = None,
    scores: Mapping[str, Sequence[Scores]] | None = None,
    device: Any = None,
) -> Tensors:
    """One sequence for each rollout, session or branch of an episode: in numpy, or in torch if `device` is given.

    `right` and `left` pad whole sequences. `split` pads prompts on the left and responses on the right,
    to the longest of each or to `widths`. `packed` joins all sequences in one row. An episode that has failed
    is left out, unless you have given it a reward. Images need the model's `processor` from transformers.
    `scores` gives names to what `client.score` has returned for the same groups.
    """
    if padding not in get_args(Padding):
        raise ValueError(f"padding must be 'right', 'left', 'split' or 'packed', not {padding!r}")
    if widths is not None and padding != "split":
        raise ValueError("widths are those of prompts and responses, so they need padding='split'")
    if isinstance(pad_id, bool) or not isinstance(pad_id, int | np.integer):
        raise ValueError(f"pad_id must be a token id, not {pad_id!r}; without a pad token, use the end-of-text token")
    contents = contents_of(results, scores, processor)
    return tensors_of(contents.rows, contents, pad_id, padding, processor, widths).to(device)


def tensors_of(
    rows: list[Row],
    contents: Contents,
    pad_id: int,
    padding: Padding,
    processor: Any,
    widths: tuple[int, int] | None = None,
) -> Tensors:
    """The arrays of some or all rows of `contents`."""
    sequences = trajectories_of(row.branch for row in rows)
    lengths = [len(sequence.token_ids) for sequence in sequences]
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    prompt_width, response_width = _widths(sequences, widths)

    if padding == "packed":
        shape, starts = (1, sum(lengths)), [(0, int(offset)) for offset in offsets[:-1]]
    elif padding == "split":
        shape = (len(sequences), prompt_width + response_width)
        starts = [(row, prompt_width - sequence.prompt_length) for row, sequence in enumerate(sequences)]
    else:
        shape = (len(sequences), max(lengths))
        starts = [(row, shape[1] - length if padding == "left" else 0) for row, length in enumerate(lengths)]

    def pad(parts: Iterable[NDArray[Any]], filler: Any, dtype: type) -> NDArray[Any]:
        return _scatter(np.full(shape, filler, dtype), starts, parts)

    input_ids = pad((sequence.token_ids for sequence in sequences), pad_id, np.int64)
    turn = pad((sequence.turn for sequence in sequences), NOT_SAMPLED, np.int64)
    experts, experts_mask = _pad_experts(sequences, contents, shape, starts)
    return Tensors(
        input_ids=input_ids,
        attention_mask=pad(map(np.ones, lengths), 0, np.int64),
        position_ids=pad(map(np.arange, lengths), 0, np.int64),
        loss_mask=pad((sequence.loss_mask for sequence in sequences), False, bool),
        logprobs=pad((sequence.logprobs for sequence in sequences), 0, np.float32),
        versions=pad((sequence.versions for sequence in sequences), NOT_SAMPLED, np.int64),
        stale_cache=pad((sequence.stale_cache for sequence in sequences), False, bool),
        constrained=pad((sequence.constrained for sequence in sequences), False, bool),
        turn=turn,
        turn_reward=pad((sequence.turn_reward for sequence in sequences), 0, np.float32),
        sequence=np.arange(len(rows)).repeat(lengths if padding == "packed" else shape[1]).reshape(shape),
        scores={name: _pad_scores(rows, name, top_k, turn != NOT_SAMPLED) for name, top_k in contents.top_k.items()},
        experts=experts,
        experts_mask=experts_mask,
        index=np.array([row.index for row in rows], np.int64),
        group=np.array([row.group for row in rows], np.int64),
        episode=np.array([row.episode for row in rows], np.int64),
        reward=np.array([row.reward or 0 for row in rows], np.float32) if contents.has_rewards else None,
        advantage=np.array([row.advantage for row in rows], np.float32) if contents.has_rewards else None,
        token_count=np.array([sequence.loss_mask.sum() for sequence in sequences], np.int64),
        logprob_sum=np.array([one.logprobs[one.loss_mask].sum(dtype=np.float64) for one in sequences], np.float32),
        offsets=offsets,
        response_width=response_width,
        total_loss_tokens=contents.loss_tokens,
        total_sequences=len(contents.rows),
        _layout=Layout.of(rows, input_ids, contents, processor, is_packed=padding == "packed"),
    )


def _widths(sequences: list[Trajectory], wanted: tuple[int, int] | None) -> tuple[int, int]:
    prompt = max(sequence.prompt_length for sequence in sequences)
    response = max(len(sequence.token_ids) - sequence.prompt_length for sequence in sequences)
    if wanted is not None and (prompt > wanted[0] or response > wanted[1]):
        raise ValueError(f"widths={wanted} would cut tokens off; this batch needs ({prompt}, {response})")
    return wanted or (prompt, response)


def _scatter(padded: NDArray[Any], starts: list[_Start], parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
    for (row, column), part in zip(starts, parts, strict=True):
        padded[row, column : column + len(part)] = part
    return padded


def _pad_scores(rows: list[Row], name: str, top_k: int, sampled: NDArray[np.bool_]) -> Scores:
    def pad(field_name: str, dtype: type, *shape: int) -> NDArray[Any]:
        padded: NDArray[Any] = np.zeros((*sampled.shape, *shape), dtype)
        if parts := [getattr(part, field_name) for row in rows for part in row.scores.get(name, ())]:
            padded[sampled] = np.concatenate(parts)
        return padded

    top = (pad("top_ids", np.int64, top_k), pad("top_logprobs", np.float32, top_k)) if top_k else (None, None)
    return Scores(pad("logprobs", np.float32), *top)


def _pad_experts(
    sequences: list[Trajectory], contents: Contents, shape: tuple[int, int], starts: list[_Start]
) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
    if contents.experts is None:
        return None, None
    (layers, top_k), dtype = contents.experts
    padded = np.empty((*shape, layers, top_k), dtype)
    # Megatron's dispatcher counts on distinct experts in every row, padding included.
    padded[:] = np.arange(top_k)
    routes = [padded[0, :0] if sequence.experts is None else sequence.experts for sequence in sequences]
    mask = _scatter(np.zeros(shape, bool), starts, (np.ones(len(rows), bool) for rows in routes))
    return _scatter(padded, starts, routes), mask


@dataclass(frozen=True, eq=False, kw_only=True)
class LogprobGap:
    """Arrays of the kind and the shape of the trainer's logprobs. Torch tensors keep their gradient."""

    mask: Any
    """The batch's `loss_mask`."""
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
    return LogprobGap(mask=mask, gap=gap, ratio=ratio, sequence_ratio=arrays.exp(sums), metrics=_gap_metrics(values))


def _gap_metrics(gaps: Any) -> dict[str, float]:
    # A batch without loss, such as a filler, reports no gap under the same names.
    gaps = gaps.astype(np.float64) if len(gaps) else np.zeros(1)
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
