"""The LoRA adapters that an engine holds.

vLLM passes over options and tensors that it does not know, and would then serve another model than the trainer's. So an
adapter that peft has saved is rewritten as the plain LoRA that vLLM understands, or refused with the reason.
"""

import itertools
import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from rollq_schemas.control import NEEDS_MERGING
from rollq_schemas.runtime.tasks import in_background
from rollq_schemas.text import listing
from rollq_worker.engines.base import Refused, Rejected
from rollq_worker.engines.shards import read_header, read_json
from rollq_worker.engines.vllm import patches
from rollq_worker.engines.vllm.generation import translated
from rollq_worker.engines.vllm.layout import Layout

_MERGE = "publish it as merged weights, by calling publish_model without `adapter`"
_WEIGHTS, _CONFIG, _PREFIX = "adapter_model.safetensors", "adapter_config.json", "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_SCALING_OPTIONS = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These options say where an adapter is put, how it trains or where it came from. Serving needs only its tensors.
_HARMLESS_OPTIONS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
# The other ways to initialise an adapter also change the base weights, which the workers do not have.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica"),
}
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


class _NeedsMerging(Refused):
    """The same model could be served as merged weights."""

    code = NEEDS_MERGING

    def __init__(self, problem: str, other_remedy: str | None = None) -> None:
        super().__init__(f"{problem}; {other_remedy}, or {_MERGE}" if other_remedy else f"{problem}; {_MERGE}")


class _Loaded(NamedTuple):
    request: Any
    folder: tempfile.TemporaryDirectory[str]
    """vLLM reads the files again after an eviction, a sleep or a base update."""
    text_only: bool


class LoraAdapters:
    def __init__(self, llm: Any, files: "AdapterFiles", on_all_ranks: Callable[..., Awaitable[list[Any]]]) -> None:
        self.llm = llm
        self.files = files
        self._on_all_ranks = on_all_ranks
        self._numbers = itertools.count(1)
        self._loaded: dict[str, _Loaded] = {}

    def request(self, weights_id: str | None, *, has_media: bool) -> Any:
        if weights_id is None:
            return None
        if has_media and self._loaded[weights_id].text_only:
            raise Rejected(
                "unsupported",
                "its adapter changes the image or audio encoder, which these workers leave out; start them with "
                f"`-- --enable-tower-connector-lora`, or {_MERGE}",
            )
        return self._loaded[weights_id].request

    async def add(self, source: Path, weights_id: str) -> None:
        folder, number = tempfile.TemporaryDirectory(prefix="rollq-adapter-"), next(self._numbers)
        text_only = await in_background(self.files.rewrite, source, Path(folder.name))
        # The prefix cache is keyed by this name, so a new adapter never meets the cache of the one it replaces.
        adapter = LoRARequest(lora_name=weights_id, lora_int_id=number, lora_path=folder.name)
        with translated():
            await self.llm.add_lora(adapter)
        self._loaded[weights_id] = _Loaded(adapter, folder, text_only)
        # Each rank of a pipeline uses only its own layers, so a module counts as unused only if no rank uses it.
        by_rank = await self._on_all_ranks("rollq_unused_lora_modules", weights_id, number, folder.name)
        if unused := set.intersection(*map(set, by_rank)):
            await self.remove(weights_id)
            raise _NeedsMerging(f"vLLM applies no adapter to {listing(sorted(unused), 3)}")

    async def remove(self, weights_id: str) -> None:
        loaded = self._loaded.pop(weights_id)
        with translated(), loaded.folder:
            await self.llm.remove_lora(loaded.request.lora_int_id)
        patches.forget_adapter_metrics(self.llm)

    async def evict_all(self) -> None:
        """vLLM loads an adapter again for the next request that names it."""
        with translated():
            for loaded in self._loaded.values():
                await self.llm.remove_lora(loaded.request.lora_int_id)

    def close(self) -> None:
        for loaded in self._loaded.values():
            loaded.folder.cleanup()


class AdaptedModule(NamedTuple):
    name: str
    """The module's name in the starting checkpoint."""
    factors: dict[str, str]
    """The names of its tensors A and B in the adapter's file."""
    rank: int
    scale: float


class AdapterFiles:
    def __init__(self, layout: Layout, vllm_config: Any, *, permutes_qk: bool) -> None:
        self._permutes_qk = permutes_qk
        self._layout = layout
        self._lora = vllm_config.lora_config
        self._absorbs_kv = vllm_config.model_config.use_mla

    def read(self, folder: Path) -> list[AdaptedModule]:
        """Raises `Refused` for an adapter that would not be served exactly."""
        if self._lora is None:
            raise _NeedsMerging("this worker has no LoRA support", "start it with `-- --enable-lora`")
        if not (folder / _WEIGHTS).is_file():
            raise Refused(
                f"the adapter has no {_WEIGHTS}; save it with peft's save_pretrained, and name its subfolder "
                "if it is not called `default`"
            )
        config, tensors = read_json(folder / _CONFIG), read_header(folder / _WEIGHTS)
        _check_options(config)
        factors: dict[str, dict[str, str]] = defaultdict(dict)
        for name in sorted(tensors):
            if re.search(r"\b(lm_head|embed_tokens|lora_embedding_[AB])\b", name):
                raise _changes_the_ends(name)
            if not (match := _FACTOR.fullmatch(name)):
                raise _NeedsMerging(f"the adapter has the tensor {name}, which is no part of a plain LoRA")
            factors[match[1]][match[2]] = name
        if not factors:
            raise Refused("the adapter has no tensors; if its model is sharded, pass that to publish_model")
        return [self._module(name, pair, tensors, config) for name, pair in factors.items()]

    def rewrite(self, folder: Path, into: Path) -> bool:
        """Returns whether the copy is right for text alone, because vLLM leaves out the adapter's towers."""
        modules, tensors = self.read(folder), load_file(folder / _WEIGHTS)
        rank, plain, text_only = max(module.rank for module in modules), {}, False
        for module in modules:
            a, b = (tensors[module.factors[side]].float() for side in "AB")
            if a.isnan().any() or b.isnan().any():
                raise Refused(f"the adapter's {module.name} holds NaN; check the trainer's loss and gradients")
            if self._is_left_out(module.name):
                text_only = text_only or bool(b.any())
                continue
            # With the scale inside B and zeros up to one rank, no option is left for vLLM to get wrong.
            padding = rank - module.rank
            plain[f"{_PREFIX}{module.name}.lora_A.weight"] = torch.nn.functional.pad(a, (0, 0, 0, padding))
            plain[f"{_PREFIX}{module.name}.lora_B.weight"] = torch.nn.functional.pad(b * module.scale, (0, padding))
        if not plain:
            raise _NeedsMerging("the adapter changes nothing in the language model")
        save_file(plain, into / _WEIGHTS)
        targets = sorted({module.name.rpartition(".")[2] for module in modules})
        (into / _CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))
        return text_only

    def _is_left_out(self, module: str) -> bool:
        return self._layout.tower(f"{module}.weight") is not None and not self._lora.enable_tower_connector_lora

    def _module(
        self, name: str, factors: dict[str, str], tensors: dict[str, Any], config: dict[str, Any]
    ) -> AdaptedModule:
        stored = self._stored_name(name)
        shapes = [tensors[factors[side]].shape for side in "AB" if side in factors]
        if not self._is_left_out(stored):
            self._check_applied(stored)
            self._check_shapes(stored, shapes, transposed=bool(config.get("fan_in_fan_out")))
        rank = _setting(config, "r", "rank_pattern", name)
        if len(shapes) < 2 or shapes[0][0] != rank or shapes[1][1] != rank:
            raise Refused(f"{name} has the shapes {shapes}, which does not fit the rank {rank} in {_CONFIG}")
        if rank > (most := self._lora.max_lora_rank):
            raise _NeedsMerging(
                f"the adapter has rank {rank}, above this worker's --max-lora-rank {most}", "raise that"
            )
        alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
        return AdaptedModule(
            stored, factors, int(rank), alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        )

    def _stored_name(self, name: str) -> str:
        layout = self._layout
        if stored := layout.stored_name(f"{name}.weight"):
            if stored in (layout.embedding, layout.head):
                raise _changes_the_ends(name)
            return stored.removesuffix(".weight")
        if re.search(r"\.experts(\.base_layer)*$", name):
            raise _NeedsMerging(f"the adapter changes {name}, whose fused experts vLLM lays out in another way")
        # A quantised layer has tensors of other names.
        if any(key.startswith(f"{name}.") for key in layout.tensors):
            return name
        raise _NeedsMerging(f"the adapter changes {name}, which the model does not have as a layer of its own")

    def _check_applied(self, module: str) -> None:
        last, targets = module.rpartition(".")[2], self._lora.target_modules
        if targets and not {last, _FUSED.get(last)} & set(targets):
            raise _NeedsMerging(f"the adapter changes {module}, which this worker's --lora-target-modules leaves out")
        if self._permutes_qk and last in ("q_proj", "k_proj"):
            raise _NeedsMerging(f"the adapter changes {module}, whose rows vLLM reorders in the base weights alone")
        if self._absorbs_kv and last == "kv_b_proj":
            raise _NeedsMerging(f"the adapter changes {module}, which vLLM folds into its attention kernel")

    def _check_shapes(self, module: str, shapes: list[tuple[int, ...]], *, transposed: bool) -> None:
        base = self._layout.tensors.get(f"{module}.weight")
        if base is not None and base.dtype[0] in "FB" and len(shapes) == 2:
            product = (shapes[1][0], *shapes[0][1:])
            if (product[::-1] if transposed else product) != base.shape:
                raise Refused(
                    f"{module} is changed by the shape {list(product)}, which does not fit {list(base.shape)}"
                )


def _changes_the_ends(name: str) -> Refused:
    # vLLM applies these to the wrong rows of prompt logprobs or, in later releases, not at all.
    return _NeedsMerging(f"the adapter changes {name}", "train it without the embeddings and the output head")


def _check_options(config: dict[str, Any]) -> None:
    """peft writes every option that it has, so an unknown one counts only if it is switched on."""
    for option, value in ({"peft_type": None} | config).items():
        is_known = option in _SCALING_OPTIONS | _HARMLESS_OPTIONS or value in _HARMLESS_VALUES.get(option, ())
        if value and not is_known:
            what = "DoRA" if option == "use_dora" else f"{option}={value!r}"
            raise _NeedsMerging(f"the adapter uses {what}, which vLLM cannot serve as a plain LoRA")


def _setting(config: dict[str, Any], option: str, by_pattern: str, module: str) -> float:
    """As in peft, the first pattern that matches the end of the module's name decides."""
    patterns = (config.get(by_pattern) or {}).items()
    matches = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    if not isinstance(value := next(matches, config.get(option)), int | float):
        raise Refused(f"{_CONFIG} has no number for {option}; save the adapter with peft's save_pretrained")
    return value
