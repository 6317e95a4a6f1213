"""The changes that rollq makes to vLLM's code or objects in the process of each rank, under the rules of `patches`."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform

from rollq_worker.engines.vllm.tracing import IS_PACKING_A_COPY

_is_reloading = ContextVar("rollq_is_reloading", default=False)
IN_A_WEIGHT_LOADER = ContextVar("rollq_in_a_weight_loader", default=False)
"""True while a layerwise reload records a weight loader's call, which it repeats once the layer has memory."""


def watch_loads(on_model: Callable[[Any], object]) -> None:
    """vLLM has no hook between building a model and loading it. Call this first, and `on_model` runs at that point.

    Test: test_every_family_survives_a_broken_load_and_takes_the_same_bits_from_rounded_tensors
    """
    build, count_loaded = base_loader.initialize_model, layerwise.get_numel_loaded

    def build_and_tell(*args: Any, **kwargs: Any) -> Any:
        on_model(model := build(*args, **kwargs))
        for parameter in model.parameters():
            # A reload asks each weight loader for its name, and some models' loaders have none.
            if isinstance(loader := getattr(parameter, "weight_loader", None), partial):
                vars(loader).setdefault("__name__", "weight_loader")
        return model

    def count_and_mark(*args: Any) -> Any:
        with _switched_on(IN_A_WEIGHT_LOADER):
            return count_loaded(*args)

    base_loader.initialize_model, layerwise.get_numel_loaded = build_and_tell, count_and_mark


def around_processing(context: Callable[[Any, Any], Any]) -> None:
    """After a load, vLLM brings some weights into its kernels' form, unannounced. That happens within `context`.

    Test: test_every_family_equals_a_fresh_load_after_50_deltas
    """
    process = base_loader.process_weights_after_loading

    def process_within(model: Any, model_config: Any, *args: Any) -> None:
        with context(model, model_config):
            process(model, model_config, *args)

    base_loader.process_weights_after_loading = process_within


def tensors_of(module: Any) -> Iterator[tuple[str, Any]]:
    """vLLM keeps some weights as plain attributes, which torch does not list.

    Test: test_every_family_equals_a_fresh_load_after_50_deltas
    """
    named = (vars(module) | module._parameters | module._buffers).items()
    return ((name, one) for name, one in named if torch.is_tensor(one) and not torch.nn.parameter.is_lazy(one))


def replace_load_weights(model: Any, watch: Callable[..., Any]) -> None:
    """vLLM does not say what a load has written. It may wrap `load_weights` in turn, so the watch has a second name.

    Test: test_a_rollout_across_two_updates_matches_span_by_span
    """
    model.load_weights = model.rollq_load_watch = watch


def redo_direct_copy(module: Any, name: str, view: Any, values: Any) -> bool:
    """Some loaders, such as gpt-oss's, copy straight into a tensor, which a layerwise reload has on the meta device.

    This gives the layer memory, repeats the copy and counts it as vLLM would. It returns False if it is too late.

    Test: test_every_family_survives_a_broken_load_and_takes_the_same_bits_from_rounded_tensors
    """
    reloading = layerwise.get_layerwise_info(module)
    if not reloading.can_load():
        return False
    absent = [key for key, tensor in module._parameters.items() if tensor is not None and tensor.is_meta]
    layerwise.materialize_layer(module, reloading)
    for key in absent:
        getattr(module, key).data.zero_()
    getattr(module, name).data.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(values)
    reloading.load_numel += view.numel()
    if reloading.load_numel >= reloading.load_numel_total:
        layerwise._layerwise_process(module, reloading)
    return True


@torch.inference_mode()  # type: ignore[untyped-decorator]
def refresh_lazy_copies(model: Any) -> None:
    """In vLLM 0.30 some layers join their weights in the first step, for good. A CUDA graph may hold the address.

    Test: test_weights_that_a_layer_has_joined_follow_an_update
    """
    for layer in model.modules():
        if (joined := vars(layer).get("_combined_gate_weight")) is not None:
            joined.copy_(torch.cat([layer.gate.weight, layer.shared_expert_gate.weight]))
        if (joined := vars(layer).get("_merged_conv_weight")) is not None:
            joined.copy_(torch.cat([one.weight.flatten(1) for one in (layer.q_conv1d, layer.k_conv1d, layer.v_conv1d)]))


def untie_head(head: Any, weight: Any, embedding: Any) -> None:
    """vLLM ties the output head to the embedding for good, and a trainer may part the two.

    Test: test_a_broken_transfer_or_a_parted_head_restarts_no_engine
    """
    head.weight, vars(head)["rollq_embedding"] = weight, embedding


def tie_head_again(head: Any) -> bool:
    """Deltas go in place only into a tied head that shares its weight. Returns whether `untie_head` had parted it.

    Test: test_a_delta_goes_in_place_again_once_a_parted_head_is_tied
    """
    if (embedding := vars(head).pop("rollq_embedding", None)) is not None:
        head.weight = embedding.weight
    return embedding is not None


def hide_from_draws(sampler: Any, tokens: Any) -> bool:
    """Every way to block a token that vLLM has also changes the logprobs of the others. This changes only the draw.

    It returns False for a sampler that it does not know.

    Test: test_a_placeholder_is_never_drawn_and_the_logprobs_stay_plain
    """

    @contextlib.contextmanager
    def hidden(logits: Any) -> Iterator[Any]:
        own = logits.index_select(1, tokens)
        logits.index_fill_(1, tokens, -torch.inf)
        yield own
        logits.index_copy_(1, tokens, own)

    def draw(original: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
        with hidden(logits):
            return original(logits, *args, **kwargs)

    def draw_with_logprobs(original: Any, logits: Any, *args: Any) -> tuple[Any, Any]:
        """The V1 runner does both in one call, so the hidden tokens get their share of the logprobs back here."""
        with hidden(logits) as own:
            drawn, logprobs = original(logits, *args)
        at = drawn.view(-1, 1).long()
        own = own - logits.gather(1, at) + logprobs.gather(1, at)
        total = torch.nn.functional.softplus(own.logsumexp(1, keepdim=True))
        return drawn, logprobs.index_copy_(1, tokens, own).sub_(total)

    home: Any = sys.modules[sampler.__module__]
    if home.__name__ == "vllm.v1.worker.gpu.sample.sampler" and hasattr(home, "gumbel_sample"):
        home.gumbel_sample = partial(draw, home.gumbel_sample)
    elif home.__name__ == "vllm.v1.sample.sampler" and hasattr(sampler, "topk_topp_sampler"):
        sampler.greedy_sample = partial(draw, sampler.greedy_sample)
        sampler.topk_topp_sampler.forward = partial(draw_with_logprobs, sampler.topk_topp_sampler.forward)
    else:
        return False
    return True


# These patches repair what the CPU backend silently gets wrong. A worker on a GPU checks no function named for the CPU.


def keep_plain_cpu_weights() -> None:
    """The kernels compute from packed copies, and vLLM drops the plain weights that a reload must fill.

    Call this before the model is built. It keeps the fast kernels, and costs a second copy of the linear weights.

    Test: test_a_rollout_across_two_updates_matches_span_by_span
    """
    from vllm.model_executor.layers import utils

    pack = utils.dispatch_cpu_unquantized_gemm

    def pack_and_keep(layer: Any, remove_weight: bool) -> None:
        # A reload would pack every linear weight a second time, just before `repacking_cpu_weights` does.
        if layer.weight.ndim == 2 and "cpu_linear" in vars(layer) and _is_reloading.get():
            return
        # vLLM 0.30 also packs a convolution in float32, for which it has no kernel.
        if layer.weight.ndim == 2 or layer.weight.dtype != torch.float32:
            with _switched_on(IS_PACKING_A_COPY) if layer.weight.ndim == 2 else contextlib.nullcontext():
                pack(layer, remove_weight=False)

    utils.dispatch_cpu_unquantized_gemm = pack_and_keep


@contextlib.contextmanager
def repacking_cpu_weights(model: Any) -> Iterator[None]:
    """A reload leaves the packed copies of linear and expert weights stale. Put this around one, on any device.

    Test: test_a_rollout_across_two_updates_matches_span_by_span
    """
    with _switched_on(_is_reloading):
        yield
    if not current_platform.is_cpu():
        return
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    repack_cpu_linears(model.modules())
    for layer in model.modules():
        method = vars(layer).get("quant_method") or layer._modules.get("quant_method")
        if isinstance(method, UnquantizedFusedMoEMethod) and hasattr(layer, "w13_weight"):
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def repack_cpu_linears(layers: Iterable[Any]) -> None:
    """Those of these layers that compute from a packed copy of their weight get a new one.

    Test: test_the_engine_holds_the_trainers_bits_after_deltas_and_after_a_deep_sleep
    """
    from vllm.model_executor.layers import utils

    for layer in layers:
        if "cpu_linear" in vars(layer):
            utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=False)


def repair_cpu_adapters() -> None:
    """Rows without an adapter have the index -1, which the kernel takes for the batch's last adapter.

    Test: test_adapters_are_replaced_and_survive_an_update_and_a_sleep
    """
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    shrink = PunicaWrapperCPU._apply_shrink

    def shrink_adapted_rows(self: Any, output: Any, *args: Any) -> None:
        shrink(self, output, *args)
        output.view(-1, output.shape[-1])[self.token_lora_indices < 0] = 0

    PunicaWrapperCPU._apply_shrink = shrink_adapted_rows
    # This step kills the engine when a batch asks for prompt logprobs. No accepted adapter needs it.
    PunicaWrapperCPU.add_lora_logits = lambda self, logits, *args, **kwargs: logits


def repair_cpu_rotary_embedding() -> None:
    """The kernel takes the heads of a query of three dimensions for tokens. DeepSeek-V3 without YaRN has such a query.

    Test: test_latent_attention_without_yarn_is_right_on_a_cpu
    """
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    kernel = RotaryEmbedding.forward_cpu

    def rotate(self: Any, positions: Any, query: Any, key: Any = None) -> Any:
        return (self.forward_native if query.ndim > 2 else partial(kernel, self))(positions, query, key)

    RotaryEmbedding.forward_cpu = rotate


@contextlib.contextmanager
def _switched_on(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
