"""Loads an update into one rank's model, and checks that it has written all that the first load wrote.

vLLM reloads a model by putting its layers on the meta device and recording the calls of their weight loaders or, from
0.35, in place. Either way, a loader that skips a tensor raises nothing and leaves the old values. So each load counts
the values that are copied into each tensor. vLLM's checksums cannot replace that count: they say only whether the
weights have changed, and a correct update may leave a tensor as it was.

The first load is also traced, which shows what a trainer may round, and where a delta's values belong.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from vllm.distributed.parallel_state import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from rollq_schemas.text import describe, listing
from rollq_worker.engines.vllm import rank_patches
from rollq_worker.engines.vllm.in_place import Changes, Placement, sample
from rollq_worker.engines.vllm.layout import Item, Layout, Translation
from rollq_worker.engines.vllm.tracing import Trace, storage_of

Slot = tuple[Any, str]
"""A module, and the name of one of its own tensors."""


class Outcome(TypedDict, total=False):
    """How a step of an update has ended on one rank."""

    error: str | None
    touched: bool
    """Whether the weights may have changed."""
    broken: bool
    """Whether the model can no longer run."""
    bytes: int


def reload(worker: Any, layout: Layout, tensors: Iterable[Item], *, in_memory: bool) -> Outcome:
    errors: list[Exception] = []
    model, translation = worker.get_model(), Translation(layout, in_memory=in_memory)
    # Some load formats build the model in a way of their own, and then there is no first load to compare with.
    watch = getattr(model, "rollq_load_watch", None) or LoadWatch(model)
    watch.latest.clear()
    watch.is_checked = True
    try:
        with rank_patches.repacking_cpu_weights(model):
            worker.reload_weights(weights_iterator=_ending_quietly(translation.of(tensors), errors.append))
            heads = (module for module in model.modules() if isinstance(module, ParallelLMHead))
            head = next(heads, None) if layout.tied else None
            problem = describe(errors[0]) if errors else watch.problem(head) or _set_head(model, head, translation)
        rank_patches.refresh_lazy_copies(model)
    except Exception as error:
        return {"error": describe(errors[0] if errors else error), "touched": True, "broken": True}
    finally:
        watch.is_checked = False
    return {"error": problem, "touched": True}


def _ending_quietly(tensors: Iterable[Item], on_error: Callable[[Exception], None]) -> Iterator[Item]:
    """An error only ends the tensors, so vLLM puts its layers back together and the engine can load other weights."""
    try:
        yield from tensors
    except Exception as error:
        on_error(error)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _set_head(model: Any, head: Any, translation: Translation) -> str | None:
    """A trainer can part a tied head from its embedding, as peft's `modules_to_save` does, and tie it again."""
    if (values := translation.head) is None:
        return None
    if head is None:
        if not get_pp_group().is_last_rank or torch.equal(values, translation.embedding):
            return None
        return "its output head differs from its embedding; start the workers from a checkpoint that does not tie them"
    others = (one for one in model.modules() if isinstance(one, VocabParallelEmbedding) and one is not head)
    tied = next((one for one in others if one.weight.data_ptr() == head.weight.data_ptr()), None)
    is_the_embedding = values is translation.embedding or torch.equal(values, translation.embedding)
    if is_the_embedding and (tied is not None or rank_patches.tie_head_again(head)):
        return None
    weight = torch.nn.Parameter(torch.empty_like(head.weight), requires_grad=False)
    weight.__dict__.update(head.weight.__dict__)
    head.weight_loader(weight, values)
    if torch.equal(weight, head.weight):
        return None
    if weight.isnan().any():
        return "the output head holds NaN; check the trainer's loss and gradients"
    if tied is not None:
        rank_patches.untie_head(head, weight, tied)
    else:
        head.weight.copy_(weight)
    return None


class LoadWatch:
    """It takes the place of a model's `load_weights`, to count what each load writes."""

    def __init__(self, model: Any) -> None:
        self.latest: Counter[Slot] = Counter()
        self.unrounded: set[str] | None = None
        self._rounded: dict[str, Any] = {}
        self.trace: Trace | None = None
        """Of the first load, until `placement` has made use of it."""
        self._samples: dict[str, Changes] = {}
        self._is_processing_traced = False
        self.is_checked = False
        """Whether the caller will ask for the `problem` of the next load. vLLM's own loads are not checked."""
        self._model = model
        self._load_weights = model.load_weights
        self._needs: list[tuple[list[Slot], int, bool]] | None = None
        rank_patches.replace_load_weights(model, self)

    def __call__(self, weights: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        trace = self.trace = Trace() if self._needs is None and not self.is_checked else None
        writes = Writes(self._model, trace)
        with writes:
            loaded = self._load_weights(writes.between(map(self._entering, weights)), *args, **kwargs)
        writes.redo_direct_copies()
        self.latest = writes.counts
        if self._needs is None:
            self._needs = writes.needs()
        if trace is not None:
            self._rounded = trace.rounding()
            self.unrounded = {name for name, dtype in self._rounded.items() if dtype is None}
        # Given the names of an incomplete load, a direct reload raises before it has made the model runnable again.
        return None if self.is_checked else loaded

    def processing(self, model_config: Any) -> Any:
        """The context in which vLLM brings the first load's weights into its kernels' form."""
        self._is_processing_traced = self.trace is not None and model_config.quantization is None
        return self.trace if self._is_processing_traced else contextlib.nullcontext()

    def placement(self) -> Placement | None:
        """Call it once, when vLLM has finished building the model."""
        trace, samples, self.trace, self._samples = self.trace, self._samples, None, {}
        return Placement(self._model, trace, samples) if trace and self._is_processing_traced else None

    def _entering(self, item: Any) -> Any:
        if self.trace is not None:
            self.trace.enter(*item[:2])
            if item[1].numel():
                self._samples[item[0]] = sample(item[1])
        # A kernel may widen a bias after the first load has rounded it, and a reload would then not round it.
        dtype = self._rounded.get(item[0])
        return (item[0], item[1].to(dtype)) if dtype is not None and item[1].ndim < 2 else item

    def problem(self, skipped: Any) -> str | None:
        """What is wrong with the model after its latest load, leaving out the module `skipped`."""
        if not self.latest:
            return "vLLM wrote none of the model's tensors"
        paths = {module: path for path, module in self._model.named_modules()}
        short, invalid = [], []
        for slots, count, is_whole in self._needs or ():
            module, name = slots[0]
            tensor, label = getattr(module, name, None), f"{paths.get(module)}.{name}"
            if module is not skipped and sum(self.latest[slot] for slot in slots) < count:
                short.append(label)
            # Padding may hold anything, so only a tensor that was written whole is looked at.
            elif is_whole and _holds_nan(tensor):
                invalid.append(label)
        if short:
            return f"vLLM did not load all of {listing(short, 3)}, as it had at its start; try another release of vLLM"
        return f"{listing(invalid, 3)} holds NaN; check the trainer's loss and gradients" if invalid else None


class Writes(TorchDispatchMode):  # type: ignore[misc]
    """Counts the values that are copied into each of a model's tensors."""

    def __init__(self, model: Any, trace: Trace | None) -> None:
        super().__init__()
        self._trace = trace
        self.counts: Counter[Slot] = Counter()
        self.slots: dict[int, list[Slot]] = defaultdict(list)
        """The slots by their storage. Several have the same one if they share a tensor."""
        self._tensors: dict[Slot, Any] = {}
        self._direct: list[tuple[Slot, Any, Any]] = []
        self._given_memory: list[StorageWeakRef] = []
        """These keep no values alive, but no other storage can take their addresses."""
        for module in model.modules():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                    self._tensors[module, name] = tensor
                    self.slots[storage_of(tensor)].append((module, name))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and (slots := self.slots.get(storage_of(args[0]))):
            self.counts[slots[0]] += args[0].numel()
            if self._trace is not None and storage_of(args[1]) not in self._trace.nodes:
                self._trace.problem = f"vLLM fills {slots[0][1]} with values that come from no tensor of the checkpoint"
            if args[0].is_meta and not args[1].is_meta and not rank_patches.IN_A_WEIGHT_LOADER.get():
                self._direct.append((slots[0], args[0], args[1]))
        result = func(*args, **(kwargs or {}))
        if self._trace is not None:
            self._trace.follow(func, args, kwargs or {}, result)
        return result

    def between(self, tensors: Iterable[Any]) -> Iterator[Any]:
        items = iter(tensors)
        while True:
            # Reading a tensor takes many operations, none of which writes to the model, and each is slow to watch.
            with _disable_current_modes():
                item = next(items, None)
            if item is None:
                return
            yield item
            self.redo_direct_copies()

    def redo_direct_copies(self) -> None:
        while self._direct:
            slot, view, values = self._direct.pop(0)
            with _disable_current_modes():
                if not rank_patches.redo_direct_copy(*slot, view, values):
                    self.counts[slot] -= view.numel()
            # A loader starts anew after the output head, and then finds the tensors that the layer has just been given.
            for name, tensor in slot[0].named_parameters(recurse=False):
                self.slots.setdefault(storage_of(tensor), [(slot[0], name)])
                self._given_memory.append(StorageWeakRef(tensor.untyped_storage()))

    def needs(self) -> list[tuple[list[Slot], int, bool]]:
        """The slots of each tensor that was written, how many values it took, and whether that was all of it."""
        sizes = ((slots, self.counts[slots[0]], self._tensors[slots[0]].numel()) for slots in self.slots.values())
        return [(slots, min(count, size), count >= size) for slots, count, size in sizes if count]


def _holds_nan(tensor: Any) -> bool:
    # Some kernels keep their weights as packed bytes, and some leave an empty tensor in their place.
    is_plain = torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
    return bool(is_plain and tensor.numel() and tensor.max().isnan())
