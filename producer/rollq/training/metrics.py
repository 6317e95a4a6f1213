"""A batch in a few numbers, for W&B or TensorBoard."""

import numpy as np

from rollq.training.samples import Sample


def batch_metrics(samples: list[Sample]) -> dict[str, float]:
    if not samples:
        return {}
    lengths = [sum(part.rollout.token_count for part in sample.parts) for sample in samples]
    staleness = [sample.staleness for sample in samples]
    figures = {
        "samples": len(samples),
        "tokens": sum(lengths),
        "length/mean": np.mean(lengths),
        "length/median": np.median(lengths),
        "length/p95": np.percentile(lengths, 95),
        "length/max": max(lengths),
        "truncated": np.mean([any(part.rollout.finish_reason == "length" for part in one.parts) for one in samples]),
        "staleness/mean": np.mean(staleness),
        "staleness/max": max(staleness),
    }
    if samples[0].episode is not None:
        figures["turns/mean"] = np.mean([len(sample.parts) for sample in samples])
        figures["failed_episodes"] = np.mean([sample.error is not None for sample in samples])
    if rewards := [sample.reward for sample in samples if sample.reward is not None]:
        figures |= {"reward/mean": np.mean(rewards), "reward/std": np.std(rewards)}
    return {name: float(value) for name, value in figures.items()}  # type: ignore[arg-type]
