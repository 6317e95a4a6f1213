"""Which weights made a row, so that no command passes off old answers as those of the present weights."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from rollq_schemas.control import ControlRecord
from rollq_schemas.errors import RollqError
from rollq_schemas.results import Result
from rollq_schemas.status import name_version
from rollq_schemas.text import listing, redact

USE_ANOTHER_QUEUE = "give another --queue to run that model, or leave out --model to use the fleet's weights"


class Weights(NamedTuple):
    """An id tells apart what a version cannot: a rollback, another queue, and a folder that was saved over."""

    version: int
    id: str | None
    adapter: str | None = None
    adapter_version: int | None = None
    adapter_id: str | None = None

    def __str__(self) -> str:
        base = name_version(self.version, None) + (f" ({self.id})" if self.id else "")
        if self.adapter is None or self.adapter_version is None:
            return base
        return f"{base} with {name_version(self.adapter_version, self.adapter)} ({self.adapter_id})"

    def are_served(self, control: ControlRecord) -> bool:
        """The record does not say what the workers' `--adapters` holds, so of those only the base is compared."""
        if is_by_name(self.adapter, control):
            return Weights(self.version, self.id).are_served(control)
        now = served(control, self.adapter)
        # Some rows of earlier releases have only versions.
        return now is not None and all(mine in (None, theirs) for mine, theirs in zip(self, now, strict=True))


def is_by_name(adapter: str | None, control: ControlRecord) -> bool:
    config = control.engine_config if adapter and adapter not in control.adapters else None
    return bool(config and config.adapters)


def served(control: ControlRecord, adapter: str | None) -> Weights | None:
    """Returns None until a worker has joined, or weights are published."""
    if (base := control.weights) is None:
        return None
    if (loaded := control.adapters.get(adapter or "")) is None:
        return Weights(base.version, base.weights_id)
    return Weights(base.version, base.weights_id, adapter, loaded.version, loaded.weights_id)


def updated_weights(control: ControlRecord, adapters: Collection[str]) -> list[Weights]:
    """The weights that would answer now, or none for the starting model, whose id is unknown until a worker joins."""
    loaded = [served(control, name) for name in sorted(adapters) if name in control.adapters]
    base, first = control.weights, control.model
    if base is None or (not loaded and first and base.version == 0 and first.fingerprint.startswith(base.weights_id)):
        return []
    return [*filter(None, loaded or [served(control, None)])]


def name_weights(updated: Sequence[Weights]) -> str:
    return " and ".join(map(str, updated)) or "version 0"


def weights_of(result: Result) -> Weights | None:
    """The weights that sampled the result's last tokens."""
    spans = [(span.version, span.weights_id) for rollout in result.rollouts for span in rollout.versions]
    if not (spans := spans or (result.response.versions if result.response else [])):
        return None
    return Weights(*max(spans), result.adapter, result.adapter_version, result.adapter_weights_id)


def is_outdated(result: Result, control: ControlRecord) -> bool:
    weights = weights_of(result)
    return bool(weights and control.weights and not weights.are_served(control))


def find_change(earlier: Collection[Weights], control: ControlRecord, output: str) -> str | None:
    """An output goes on only under weights that have already made some of its rows."""
    for adapter in {weights.adapter for weights in earlier}:
        made = sorted((weights for weights in earlier if weights.adapter == adapter), key=lambda one: -one.version)
        if (now := served(control, adapter)) and not any(weights.are_served(control) for weights in made):
            change = f"{output} has rows from {listing(map(str, made), 3)}, and {now} would answer now"
            return f"the weights have changed: {change}"
    return None


def check_serves(control: ControlRecord, model: str, queue: str) -> None:
    """A worker with `model` has joined, so that is either the queue's first model or its present weights."""
    assert control.model is not None and control.weights is not None
    fingerprint, source = control.fingerprints.get(control.weights.weights_id, ""), control.weights.source
    if fingerprint.partition("@")[0] == control.model.fingerprint or source in (model, str(Path(model).resolve())):
        return
    present = f"version {control.weights.version}" + (f" from {redact(source)}" if source else "")
    problem = f"the queue {queue!r} has moved on to {present}, which would answer in the place of {redact(model)}"
    raise RollqError(f"{problem}; {USE_ANOTHER_QUEUE}")
