"""Repairs to vLLM's CPU backend.

Its kernels compute from packed copies of the weights, which a reload leaves stale or unpacked.
"""

from typing import Any

from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

_pack_linear = utils.dispatch_cpu_unquantized_gemm


def keep_plain_weights() -> None:
    """Before the model is built. It costs a second copy of the linear weights, and keeps the fast kernels."""
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: _pack_linear(layer, remove_weight=False)


def repair_adapters() -> None:
    shrink = PunicaWrapperCPU._apply_shrink

    def shrink_adapted_rows(self: Any, output: Any, *args: Any) -> None:
        # Rows without an adapter have the index -1, which the kernel takes for the last adapter.
        shrink(self, output, *args)
        output.view(-1, output.shape[-1])[self.token_lora_indices < 0] = 0

    PunicaWrapperCPU._apply_shrink = shrink_adapted_rows
    # This step kills the engine when a batch asks for prompt logprobs. No accepted adapter needs it.
    PunicaWrapperCPU.add_lora_logits = lambda self, logits, *args, **kwargs: logits


def repack(model: Any) -> None:
    for layer in model.modules():
        method = vars(layer).get("quant_method") or layer._modules.get("quant_method")
        if "cpu_linear" in vars(layer):
            _pack_linear(layer, remove_weight=False)
        elif isinstance(method, UnquantizedFusedMoEMethod) and hasattr(layer, "w13_weight"):
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)
