"""Loads an update into one rank's model, and makes sure that it has taken."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.distributed.parallel_state import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.platforms import current_platform

from rollq_schemas.text import describe
from rollq_worker.engines.vllm.layout import Item, Layout, Translation
from rollq_worker.engines.vllm.writes import LoadWatch

Outcome = dict[str, Any]


def reload(worker: Any, layout: Layout, tensors: Iterable[Item], *, in_memory: bool) -> Outcome:
    errors: list[Exception] = []
    model, translation = worker.get_model(), Translation(layout, in_memory=in_memory)
    # Some load formats build the model in a way of their own, and then there is no first load to compare with.
    watch = getattr(model, "rollq_load_watch", None) or LoadWatch(model)
    watch.latest.clear()
    watch.is_judge = True
    try:
        with _repacking(model):
            worker.reload_weights(weights_iterator=_ending_quietly(translation.of(tensors), errors.append))
            head = _output_head(model) if layout.tied else None
            problem = describe(errors[0]) if errors else watch.problem(head) or _set_head(model, head, translation)
    except Exception as error:
        return {"error": describe(errors[0] if errors else error), "touched": True, "broken": True}
    finally:
        watch.is_judge = False
    return {"error": problem, "touched": True}


def _repacking(model: Any) -> contextlib.AbstractContextManager[None]:
    if not current_platform.is_cpu():
        return contextlib.nullcontext()
    from rollq_worker.engines.vllm import cpu

    return cpu.repacking(model)


def _ending_quietly(tensors: Iterable[Item], on_error: Callable[[Exception], None]) -> Iterator[Item]:
    # This lets vLLM put its layers back together, so the engine lives to load other weights.
    try:
        yield from tensors
    except Exception as error:
        on_error(error)


def _output_head(model: Any) -> Any:
    return next((module for module in model.modules() if isinstance(module, ParallelLMHead)), None)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _set_head(model: Any, head: Any, translation: Translation) -> str | None:
    """A trainer can part a tied head from its embedding, as peft's `modules_to_save` does, and tie it again."""
    if (values := translation.head) is None:
        return None
    if head is None:
        if not get_pp_group().is_last_rank or torch.equal(values, translation.embedding):
            return None
        return "its output head differs from its embedding; start the workers from a checkpoint that does not tie them"
    embeddings = (module for module in model.modules() if isinstance(module, VocabParallelEmbedding))
    is_shared = any(other is not head and other.weight.data_ptr() == head.weight.data_ptr() for other in embeddings)
    if is_shared and values is translation.embedding:
        return None
    weight = torch.nn.Parameter(torch.empty_like(head.weight), requires_grad=False)
    weight.__dict__.update(head.weight.__dict__)
    head.weight_loader(weight, values)
    if torch.equal(weight, head.weight):
        return None
    if weight.isnan().any():
        return "the output head holds NaN; check the trainer's loss and gradients"
    if is_shared:
        head.weight = weight
    else:
        head.weight.copy_(weight)
    return None
