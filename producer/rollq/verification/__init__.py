"""What a check of `rollq verify` finds, and the limits that it is judged by. This needs no torch."""

from msgspec import Struct

from rollq_schemas.control import probe_tolerance
from rollq_schemas.status import WorkerStatus


class Limits(Struct, frozen=True):
    precision: str
    normal: str
    gap: float
    """The largest mean difference of logprobs that passes."""
    experts: float
    """The least share of equal experts that passes. Rounding decides between experts with close scores."""


def limits_for(worker: WorkerStatus) -> Limits:
    """docs/tested.md has the measurements behind these."""
    config = worker.engine_config
    assert config is not None and config.dtype is not None
    if quantised := config.quantization or (config.kv_cache_dtype if "fp" in config.kv_cache_dtype else None):
        return Limits(quantised, "of about 0.3 in FP8", probe_tolerance(full_precision=False, quantised=True), 0.7)
    if config.dtype == "float32":
        return Limits(config.dtype, "under 0.0001", 0.001, 0.999)
    return Limits(config.dtype, "of up to 0.1", probe_tolerance(full_precision=False, quantised=False), 0.85)


class Finding(Struct, frozen=True, kw_only=True):
    check: str
    tokens: int = 0
    mean_gap: float | None = None
    largest_gap: float | None = None
    gap_to_other_weights: float | None = None
    """The mean gap to weights that the rollouts should not be from, which shows what the check can tell apart."""
    equal_experts: float | None = None
    problem: str | None = None
    skipped: str | None = None
