"""Repairs to vLLM's CPU backend.

Its kernels compute from packed copies of the weights, which a reload leaves stale or unpacked.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.sample.ops import topk_topp_sampler

_pack_linear = utils.dispatch_cpu_unquantized_gemm
_is_reloading = ContextVar("rollq_is_reloading", default=False)


def keep_plain_weights() -> None:
    """Call this before the model is built. It keeps the fast kernels, and costs a second copy of linear weights."""

    def pack(layer: Any, remove_weight: bool) -> None:
        # A reload would pack every linear weight a second time, just before `repacking` does.
        if layer.weight.ndim == 2 and "cpu_linear" in vars(layer) and _is_reloading.get():
            return
        # vLLM 0.30 also packs a convolution in float32, for which it has no kernel.
        if layer.weight.ndim == 2 or layer.weight.dtype != torch.float32:
            _pack_linear(layer, remove_weight=False)

    utils.dispatch_cpu_unquantized_gemm = pack


def repair_adapters() -> None:
    shrink = PunicaWrapperCPU._apply_shrink

    def shrink_adapted_rows(self: Any, output: Any, *args: Any) -> None:
        # Rows without an adapter have the index -1, which the kernel takes for the last adapter.
        shrink(self, output, *args)
        output.view(-1, output.shape[-1])[self.token_lora_indices < 0] = 0

    PunicaWrapperCPU._apply_shrink = shrink_adapted_rows
    # This step kills the engine when a batch asks for prompt logprobs. No accepted adapter needs it.
    PunicaWrapperCPU.add_lora_logits = lambda self, logits, *args, **kwargs: logits


def repair_rotary_embedding() -> None:
    kernel = RotaryEmbedding.forward_cpu

    def rotate(self: Any, positions: Any, query: Any, key: Any = None) -> Any:
        # The kernel takes the heads of such a query for tokens. DeepSeek-V3 without YaRN has one.
        return (self.forward_native if query.ndim > 2 else partial(kernel, self))(positions, query, key)

    RotaryEmbedding.forward_cpu = rotate


def repair_interpreter() -> None:
    """Triton's interpreter, which stands in for a compiler beside the official vLLM, fails on some of its kernels."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def as_booleans(mask: Any) -> Any:
        # The masks of grammars and of draft tokens come as integers, and the interpreter takes only booleans.
        return TensorHandle(mask.data.astype(bool), mask.dtype)

    def load_by_any_mask(self: Any, pointers: Any, mask: Any, *args: Any) -> Any:
        return load(self, pointers, as_booleans(mask), *args)

    def store_by_any_mask(self: Any, pointers: Any, values: Any, mask: Any, *args: Any) -> Any:
        return store(self, pointers, values, as_booleans(mask), *args)

    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load_by_any_mask, store_by_any_mask
    # It also fails on the kernel of top-k and top-p. This switches to vLLM's version of it in plain torch.
    topk_topp_sampler.HAS_TRITON = False
    if hasattr(topk_topp_sampler, "apply_top_k_top_p_cpu"):
        # The kernel behind this one is newer than the CPU kernels that there are to borrow.
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch


@contextlib.contextmanager
def repacking(model: Any) -> Iterator[None]:
    """Put this around a reload."""
    token = _is_reloading.set(True)
    try:
        yield
    finally:
        _is_reloading.reset(token)
    for layer in model.modules():
        method = vars(layer).get("quant_method") or layer._modules.get("quant_method")
        if "cpu_linear" in vars(layer):
            _pack_linear(layer, remove_weight=False)
        elif isinstance(method, UnquantizedFusedMoEMethod) and hasattr(layer, "w13_weight"):
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)
