"""Results as the padded arrays that a trainer's forward pass takes, and that pass's logprobs beside the rollouts'."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from rollq.episodes.episode import Episode
from rollq.episodes.rows import NOT_SAMPLED, Branch, Trajectory, rollouts_of, trajectories_of
from rollq.episodes.session import Session
from rollq_schemas.errors import RollqError
from rollq_schemas.results import Result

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
    """True for sampled tokens."""
    logprobs: Any
    """The logprob of the token in the same column, which the logits one column earlier predict. 0 unless sampled."""
    versions: Any
    """The version of the weights that sampled the token, or -1 if it was not sampled."""
    experts: Any
    """`[rows, columns, layers, top_k]`, or None if the rollouts have none."""
    experts_mask: Any
    """True where the engine routed the token. Elsewhere `experts` holds 0 to top_k - 1."""
    group: Any
    """Per sequence, the index of its result, session, episode or group of episodes."""
    token_count: Any
    """Per sequence, the number of sampled tokens."""
    logprob_sum: Any
    """Per sequence, the sum of the sampled tokens' logprobs."""
    offsets: Any
    """The running total of the sequences' lengths, from 0: the `cu_seqlens` of a packed batch."""
    response_width: int
    """With `left` or `split` padding, the last so many columns hold every response."""
    stale_cache: Any = None
    """Token by token, true where it was sampled over a KV cache that older weights had built."""
    constrained: Any = None
    """Token by token, true where a grammar narrowed the choice."""
    episode: Any = None
    """Per sequence, the index of its episode among all that were given. A rollout or a session counts as one."""
    reward: Any = None
    """Per sequence, its episode's reward, or NaN if it has none yet. It is None if no episode was given."""
    turn: Any = None
    """Token by token, the index of the turn that sampled it, or -1."""
    turn_reward: Any = None
    """Token by token, what `reward_turn` gave the turn that sampled it, or 0."""


def collate(
    results: Iterable[Result | Session | Episode | Sequence[Episode]],
    *,
    pad_id: int,
    padding: Padding = "right",
    widths: tuple[int, int] | None = None,
    device: Any = None,
) -> Tensors:
    """One sequence for each rollout, session or branch of an episode: in numpy, or in torch if `device` is given.

    `right` and `left` pad whole sequences. `split` pads prompts on the left and responses on the right,
    to the longest of each or to `widths`. `packed` joins all sequences in one row. An episode that has failed
    is left out, unless you have given it a reward.
    """
    if padding not in get_args(Padding):
        raise ValueError(f"padding must be 'right', 'left', 'split' or 'packed', not {padding!r}")
    if widths is not None and padding != "split":
        raise ValueError("widths are those of prompts and responses, so they need padding='split'")
    if isinstance(pad_id, bool) or not isinstance(pad_id, int | np.integer):
        raise ValueError(f"pad_id must be a token id, not {pad_id!r}; without a pad token, use the end-of-text token")
    attempts = [(group, *attempt) for group, item in enumerate(results) for attempt in _attempts(item)]
    sequences = [sequence for _, branches, _ in attempts for sequence in trajectories_of(branches)]
    if not sequences:
        raise ValueError("there is nothing to collate; give a result, a session, or a sound episode with a turn")
    counts = [len(branches) for _, branches, _ in attempts]
    episodes = [episode for _, _, episode in attempts]
    rewards = [np.nan if episode is None or episode.reward is None else episode.reward for episode in episodes]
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

    versions = pad((sequence.versions for sequence in sequences), NOT_SAMPLED, np.int64)
    experts, experts_mask = _pad_experts(sequences, shape, starts)
    arrays: dict[str, Any] = {
        "input_ids": pad((sequence.token_ids for sequence in sequences), pad_id, np.int64),
        "attention_mask": pad(map(np.ones, lengths), 0, np.int64),
        "position_ids": pad(map(np.arange, lengths), 0, np.int64),
        "loss_mask": versions != NOT_SAMPLED,
        "logprobs": pad((sequence.logprobs for sequence in sequences), 0, np.float32),
        "versions": versions,
        "stale_cache": pad((sequence.stale_cache for sequence in sequences), False, bool),
        "constrained": pad((sequence.constrained for sequence in sequences), False, bool),
        "turn": pad((sequence.turn for sequence in sequences), NOT_SAMPLED, np.int64),
        "turn_reward": pad((sequence.turn_reward for sequence in sequences), 0, np.float32),
        "experts": experts,
        "experts_mask": experts_mask,
        "group": np.array([group for group, _, _ in attempts], np.int64).repeat(counts),
        "episode": np.arange(len(attempts), dtype=np.int64).repeat(counts),
        "reward": np.array(rewards, np.float32).repeat(counts) if any(episodes) else None,
        "token_count": np.array([(sequence.versions != NOT_SAMPLED).sum() for sequence in sequences], np.int64),
        "logprob_sum": np.array([sequence.logprobs.sum(dtype=np.float64) for sequence in sequences], np.float32),
        "offsets": offsets,
    }
    if device is not None:
        import torch

        arrays = {name: None if array is None else torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return Tensors(**arrays, response_width=response_width)


def _attempts(item: object) -> Iterator[tuple[list[Branch], Episode | None]]:
    """The rows of each rollout, session or episode in `item`."""
    if isinstance(item, Session):
        yield [item._branch()], None
    elif isinstance(item, Result):
        for rollout in rollouts_of(item):
            if item.experts_start and rollout.experts is not None:
                lack = f"job {item.id!r} lacks its first {item.experts_start} expert rows"
                raise RollqError(f"{lack}; collate its Session or its episode")
            yield [Branch.of(item, rollout)], None
    else:
        for episode in item if isinstance(item, list | tuple) else [item]:
            if not isinstance(episode, Episode):
                raise TypeError(f"collate takes results and sessions, or episodes, not {type(item).__name__}")
            is_left_out = episode.status == "failed" and episode.reward is None
            yield [] if is_left_out else episode.branches, episode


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


def _pad_experts(
    sequences: list[Trajectory], shape: tuple[int, int], starts: list[_Start]
) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
    routes = [sequence.experts for sequence in sequences if sequence.experts is not None]
    if not routes:
        return None, None
    if len(routes) < len(sequences) or len({rows.shape[1:] for rows in routes}) > 1:
        raise RollqError(
            f"{len(routes)} of {len(sequences)} sequences have experts, but all need them in one shape; "
            "set Job.experts to True or False, and collate one model's rollouts at a time"
        )
    layers, top_k = routes[0].shape[1:]
    # torch can do little with uint16.
    padded = np.empty((*shape, layers, top_k), np.uint8 if routes[0].dtype == np.uint8 else np.int16)
    # Megatron's dispatcher counts on distinct experts in every row, padding included.
    padded[:] = np.arange(top_k)
    mask = _scatter(np.zeros(shape, bool), starts, (np.ones(len(rows), bool) for rows in routes))
    return _scatter(padded, starts, routes), mask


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
    return LogprobGap(mask=mask, gap=gap, ratio=ratio, sequence_ratio=arrays.exp(sums), metrics=_gap_metrics(values))


def _gap_metrics(gaps: Any) -> dict[str, float]:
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
