"""Repairs to vLLM's CPU backend.

Its kernels compute from packed copies of the weights, which a reload leaves stale or unpacked.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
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


def repair_interpreter() -> None:
    """Triton's interpreter, which stands in for a compiler beside the official vLLM, fails on two of its kernels."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    store = InterpreterBuilder.create_masked_store

    def store_by_any_mask(self: Any, pointers: Any, values: Any, mask: Any, *args: Any) -> Any:
        # A grammar's mask comes as integers, and the interpreter takes only booleans.
        return store(self, pointers, values, TensorHandle(mask.data.astype(bool), mask.dtype), *args)

    InterpreterBuilder.create_masked_store = store_by_any_mask
    # The other kernel is that of top-k and top-p. This switches to vLLM's version of it in plain torch.
    topk_topp_sampler.HAS_TRITON = False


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
