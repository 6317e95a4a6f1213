"""A step in a few numbers, for W&B or TensorBoard.

Rewards, lengths and failures are those of every group that ended for the step. A filter such as DAPO's keeps only the
groups whose rewards differ, so the batch alone would look the same however well or badly the policy does.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rollq.training.samples import Rewardable


class Measured(NamedTuple):
    """What the metrics need of a sample. A dropped one waits in this form, without its tokens, for the next batch."""

    environment: str | None
    is_kept: bool
    length: int
    staleness: int
    reward: float | None
    means: list[tuple[str, float]]
    """Its part in each metric that is a plain mean."""


def measure(sample: Rewardable) -> Measured:
    turns = [part for part in sample.parts if not part.is_side_call]
    is_cut = bool(sample.truncated) or any(part.rollout.finish_reason == "length" for part in turns)
    means: list[tuple[str, float]] = [("truncated", is_cut)]
    if sample.episode is not None:
        means += [("turns/mean", len(turns)), ("failed_episodes", sample.error is not None)]
    means += (("turn_reward/mean", part.reward) for part in turns if part.reward is not None)
    for name, value in (sample.info or {}).items():
        means += [(f"info/{name}", value)] if isinstance(value, int | float) and abs(value) < 1e300 else []
    length = sum(part.rollout.token_count for part in turns)
    return Measured(sample.environment, sample.dropped is None, length, sample.staleness or 0, sample.reward, means)


def step_metrics(ended: list[Measured]) -> dict[str, float]:
    if not ended:
        return {}
    batch, lengths = [one for one in ended if one.is_kept], [one.length for one in ended]
    figures = {
        "samples": len(batch),
        "ended_samples": len(ended),
        "tokens": sum(one.length for one in batch),
        "length/mean": np.mean(lengths),
        "length/median": np.median(lengths),
        "length/p95": np.percentile(lengths, 95),
        "length/max": max(lengths),
    }
    if staleness := [one.staleness for one in batch]:
        figures |= {"staleness/mean": np.mean(staleness), "staleness/max": max(staleness)}
    if rewards := [one.reward for one in ended if one.reward is not None]:
        figures |= {"reward/mean": np.mean(rewards), "reward/std": np.std(rewards)}
    series: dict[str, list[float]] = defaultdict(list)
    series["reward/batch_mean"] = [one.reward for one in batch if one.reward is not None]
    for name, value in (mean for one in ended for mean in one.means):
        series[name].append(value)
    figures |= {name: np.mean(values, dtype=float) for name, values in series.items() if values}
    return {name: float(value) for name, value in figures.items()}  # type: ignore[arg-type]
