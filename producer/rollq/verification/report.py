"""The outcome of one check, and the gaps that are normal for a precision."""

from typing import NamedTuple

from msgspec import Struct

from rollq_schemas.control import probe_tolerance


class Limits(NamedTuple):
    precision: str
    normal: str
    gap: float
    """The largest mean difference of logprobs that passes."""
    experts: float
    """The least share of equal experts that passes. Rounding decides between experts with close scores."""


def limits_for(dtype: str, quantisation: str | None) -> Limits:
    """docs/verify.md has the measurements behind these."""
    if quantisation:
        return Limits(quantisation, "of about 0.3 in FP8", probe_tolerance(full_precision=False, quantised=True), 0.7)
    if dtype == "float32":
        return Limits(dtype, "under 0.0001", 0.001, 0.999)
    return Limits(dtype, "of up to 0.1", probe_tolerance(full_precision=False, quantised=False), 0.85)


class Finding(Struct, frozen=True, kw_only=True):
    check: str = ""
    tokens: int = 0
    mean_gap: float | None = None
    largest_gap: float | None = None
    gap_to_other_weights: float | None = None
    """The mean gap to weights that the rollouts should not be from, which shows what the check can tell apart."""
    equal_experts: float | None = None
    problem: str | None = None
    skipped: str | None = None
