"""The settings of a worker's engine that decide what a rollout holds. All workers of a queue must share them.

Code reads the fields of `EngineConfig`. Redis and `rollq status --json` hold the same settings as `traits`: text under
labels that an operator can read. The labels are stored keys, so they never change.
"""

from collections.abc import Mapping

from msgspec import Struct

_CONTEXT, _MASKS, _UNROUNDED = "the context (--max-model-len)", "--return-sampling-mask", "unrounded tensors"
_DTYPE, _QUANTIZATION, _KV_CACHE_DTYPE = "--dtype", "--quantization", "--kv-cache-dtype"
_ADAPTERS = "--adapters"
EXPERT_CAPTURE = "expert capture"
# A token is stored as its id and its logprob, and as text in a request and in an answer.
_TOKEN_BYTES = 16


class EngineConfig(Struct, frozen=True, kw_only=True):
    context: int
    sampling_masks: bool = False
    dtype: str | None = None
    """torch's name for it. The simulated engine has none."""
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    unrounded: frozenset[str] | None = None
    """The tensors, each by its `kind_of`, that a trainer must not round. None if the engine has not found out."""
    adapters: str | None = None
    """The folder from which the workers load an adapter that nobody has published."""
    flags: dict[str, str] = {}
    """Further settings by their labels. They are compared and shown."""

    @property
    def longest_rollout_bytes(self) -> int:
        """About what a conversation holds that fills the context."""
        shape = self.flags.get(EXPERT_CAPTURE, "off")
        layers, top_k, experts = (0, 0, 0) if shape == "off" else map(int, shape.split("x"))
        return self.context * (_TOKEN_BYTES + layers * top_k * (1 if experts <= 256 else 2))

    @classmethod
    def from_traits(cls, traits: Mapping[str, str]) -> "EngineConfig | None":
        """There are no traits before an engine has started."""
        if not (rest := dict(traits)):
            return None
        quantization, unrounded = rest.pop(_QUANTIZATION, "none"), rest.pop(_UNROUNDED, None)
        adapters = rest.pop(_ADAPTERS, "none")
        return cls(
            context=int(rest.pop(_CONTEXT, 0)),
            sampling_masks=rest.pop(_MASKS, "off") == "on",
            dtype=rest.pop(_DTYPE, None),
            quantization=None if quantization == "none" else quantization,
            kv_cache_dtype=rest.pop(_KV_CACHE_DTYPE, "auto"),
            unrounded=None if unrounded is None else frozenset(unrounded.split()),
            adapters=None if adapters == "none" else adapters,
            flags=rest,
        )

    def as_traits(self) -> dict[str, str]:
        traits = {
            _CONTEXT: str(self.context),
            _MASKS: "on" if self.sampling_masks else "off",
            _DTYPE: self.dtype,
            _QUANTIZATION: self.quantization or "none",
            _KV_CACHE_DTYPE: self.kv_cache_dtype,
            _ADAPTERS: self.adapters or "none",
            _UNROUNDED: None if self.unrounded is None else " ".join(sorted(self.unrounded)),
        }
        return {label: value for label, value in traits.items() if value is not None} | self.flags

    def differences(self, recorded: Mapping[str, str]) -> list[str]:
        """A phrase for each setting that the queue records otherwise. Workers may differ in `unrounded`."""
        return [
            f"{label} is {value} here and {recorded[label]} on the queue"
            for label, value in self.as_traits().items()
            if recorded.get(label, value) != value and label != _UNROUNDED
        ]
