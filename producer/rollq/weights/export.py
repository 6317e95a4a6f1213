"""A trainer's model as a checkpoint or an adapter on disk, however it is wrapped or sharded. Imports torch."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from rollq.weights import checkpoint_form
from rollq.weights.buckets import TensorSource, is_first_rank
from rollq.weights.merging import tuned_layers
from rollq.weights.precision import Rounding
from rollq.weights.wrappers import plain_state, unwrap, without_peft
from rollq_schemas.errors import ControlError
from rollq_schemas.text import describe, listing
from rollq_schemas.weights.files import BASE_PREFIX


def beyond_one_adapter(model: Any) -> str | None:
    """What a peft model has beside its base model and one adapter, or None."""
    without_peft(model, {})  # This refuses the kinds that merging would not help.
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        return f"it has {len(active)} active adapters"
    for name, config in model.peft_config.items():
        start = getattr(config, "init_lora_weights", True)
        if name not in active and isinstance(start, str) and start != "gaussian":
            return f"its adapter {name!r} may have changed the base weights as it began"
    for path, layer in tuned_layers(model).items():
        if (
            layer.disable_adapters
            or set(getattr(layer, "merged_adapters", ())) - set(active)
            or _is_rescaled(layer, active[0])
        ):
            return f"{path} was disabled, rescaled or merged with another adapter"
    trained = [name for name, tensor in model.named_parameters() if tensor.requires_grad]
    if others := [name for name in trained if not model.peft_config.keys() & name.split(".")]:
        return f"it also trains {listing(others, 2)}"
    return None


def _is_rescaled(layer: Any, adapter: str) -> bool:
    if adapter not in getattr(layer, "use_rslora", ()):
        return False
    rank = layer.r[adapter] ** 0.5 if layer.use_rslora[adapter] else layer.r[adapter]
    return not math.isclose(layer.scaling[adapter], layer.lora_alpha[adapter] / rank)


class Export:
    def __init__(
        self,
        model: Any,
        *,
        as_adapter: bool,
        state: Mapping[str, Any] | None = None,
        by_tensor: bool = False,
        without: Collection[str] = (),
    ) -> None:
        """`state` stands in for the model's own state dict, where a framework has gathered that already.

        With `by_tensor`, it is read through `stored_tensors`, and otherwise through `save_pretrained`. `without` names
        the config files to leave out.
        """
        self._without = {prefix + name for name in without for prefix in ("", BASE_PREFIX)}
        self.model, self._as_adapter = unwrap(model), as_adapter and hasattr(unwrap(model), "peft_config")
        if self._as_adapter and (what := beyond_one_adapter(self.model)):
            raise ValueError(
                f"an adapter alone would not give this model: {what}; leave out `adapter` to publish it merged"
            )
        given = model.state_dict() if state is None else state
        self._state: dict[str, Any] | None = plain_state(given)
        self._is_sharded = any(isinstance(tensor, DTensor) for tensor in given.values())
        self._is_replicated = isinstance(model, DistributedDataParallel)
        self._tensors = TensorSource(())
        if self._as_adapter and self._is_sharded:
            names = self.model.peft_config.keys()
            self._tensors = TensorSource({name: t for name, t in self._state.items() if names & name.split(".")})
        elif not self._as_adapter and (
            by_tensor or self._is_sharded or hasattr(self.model, "peft_config") or tuned_layers(model)
        ):
            self._tensors = TensorSource(model, given)
            self.model, self._state = without_peft(model, {})[0], {}
        elif state is None and list(given) == list(self._state):
            # Left to itself, transformers also saves what accelerate has offloaded.
            self._state = None
        self._tensors.sharded = self._is_sharded

    async def publish(self, lead: Callable[["Export"], Awaitable[int]]) -> int:
        """Every rank of a sharded model takes part in gathering it, and learns the version from rank 0."""
        if not is_first_rank() and (self._is_sharded or self._is_replicated):
            outcome = await asyncio.to_thread(self._tensors.agree, None)
            if isinstance(outcome, int):
                return outcome
            raise ControlError(outcome or "this model is not sharded, so call publish_model on rank 0 alone")
        try:
            version = await lead(self)
        except Exception as error:
            if self._is_sharded:
                await asyncio.to_thread(self._tensors.agree, describe(error))
            raise
        await asyncio.to_thread(self._tensors.agree, version)
        return version

    def stored_tensors(
        self, dtype: Any, unrounded: frozenset[str] | None = frozenset()
    ) -> Iterator[tuple[str, Any, Any]]:
        return checkpoint_form.stored_tensors(self.model, self._tensors, Rounding(dtype, unrounded))

    def config_files(self, dtype: Any) -> dict[str, bytes]:
        files = checkpoint_form.config_files(self.model, dtype)
        return {name: content for name, content in files.items() if name not in self._without}

    def save_pretrained(self, folder: Path) -> None:
        if self._state is None:
            options = {}
        else:
            options = {"state_dict": self._state | {name: tensor.cpu() for name, tensor in self._tensors.gathered()}}
        if self._as_adapter:
            self._save_adapter(folder, options)
            for name, content in checkpoint_form.config_files(without_peft(self.model, {})[0], None).items():
                (folder / f"{BASE_PREFIX}{name}").write_bytes(content)
        elif vars(self.model).get("_hf_peft_config_loaded"):
            # transformers would save only the adapter that was added to this model.
            self.model._hf_peft_config_loaded = False
            try:
                self.model.save_pretrained(folder, **options)
            finally:
                self.model._hf_peft_config_loaded = True
        else:
            self.model.save_pretrained(folder, **options)
        for name in self._without:
            (folder / name).unlink(missing_ok=True)

    def _save_adapter(self, folder: Path, options: dict[str, Any]) -> None:
        if callable(self.model.active_adapters):
            self.model.save_pretrained(folder, **options)
            return
        (name,) = self.model.active_adapters
        self.model.save_pretrained(folder, selected_adapters=[name], **options)
        # peft puts an adapter of any name but `default` into a subfolder.
        for file in (folder / name).iterdir() if name != "default" else ():
            file.rename(folder / file.name)
