"""A worker extension under which a tiny model says what a test needs, with the logprobs that it truly gives to that.

The test writes the tokens of the next reply to the file that `FORCED_TOKENS` names, and makes one call at a time.
Two CPU kernels that take only bfloat16 are also made to run in float32, so that logprobs can be compared closely.
"""

import contextlib
import importlib
import json
import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.core.sched.scheduler import Scheduler

from tests.vllm.engine_weights import Extension  # noqa: F401 (vLLM asks for it by name)

_latest = {}
_kernel = getattr(_custom_ops, "cpu_attention_with_kv_cache", None)


def _add_request(self, request, add_request=Scheduler.add_request):
    _latest.update(request=request, tokens=json.loads(Path(os.environ["FORCED_TOKENS"]).read_text()))
    add_request(self, request)


def _forcing(sample):
    def sample_and_replace(*args, **kwargs):
        sampled, distribution = sample(*args, **kwargs)
        if _latest and (rest := _latest["tokens"][_latest["request"].num_output_tokens :]):
            sampled = torch.full_like(sampled, rest[0])
        return sampled, distribution

    return sample_and_replace


def _attend(*args, s_aux, **kwargs):
    """The kernel of vLLM 0.30 takes gpt-oss's sinks only in bfloat16."""
    _kernel(*args, s_aux=None if s_aux is None else s_aux.bfloat16(), **kwargs)


def _gated_delta_rule(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: gdn_attention.LayerNameType
) -> None:
    """Qwen3.5's linear attention in float32, on vLLM's own cache of states. vLLM's CPU kernel takes only bfloat16."""
    context, name = get_forward_context(), gdn_attention._resolve_layer_name(layer_name)
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[name]
    batch, (windows, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    windows = windows.transpose(1, 2) if gdn_attention.is_conv_state_dim_first() else windows
    starts = batch.non_spec_query_start_loc.tolist()
    for index, slot in enumerate(batch.non_spec_state_indices_tensor[: len(starts) - 1].tolist()):
        if batch.has_initial_state is not None and not batch.has_initial_state[index]:
            windows[slot], states[slot] = 0, 0
        span = slice(starts[index], starts[index + 1])
        inputs = torch.cat([windows[slot], mixed_qkv[span]])
        windows[slot] = inputs[-len(windows[slot]) :]
        mixed = functional.silu(functional.conv1d(inputs.T, layer.conv1d.weight, groups=inputs.shape[1])).T
        queries, keys, values = (part[0] for part in layer.rearrange_mixed_qkv(mixed.contiguous()))
        queries, keys = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (queries, keys))
        decays = (-layer.A_log.exp() * functional.softplus(a[span] + layer.dt_bias)).exp()
        state = states[slot]
        steps = zip(queries, keys, values, decays, b[span].sigmoid(), core_attn_out[span], strict=True)
        for query, key, value, decay, rate, out in steps:
            state *= decay[:, None, None]
            error = value - torch.einsum("hvk,hk->hv", state, key)
            state += torch.einsum("hv,hk->hvk", error * rate[:, None], key)
            out[:] = torch.einsum("hvk,hk->hv", state, query) / query.shape[-1] ** 0.5


Scheduler.add_request = _add_request
for module in ("vllm.v1.sample.sampler", "vllm.v1.worker.gpu.sample.sampler"):
    # Newer releases have only the second of these.
    with contextlib.suppress(ModuleNotFoundError):
        sampler = importlib.import_module(module).Sampler
        sampler.sample = _forcing(sampler.sample)
_custom_ops.cpu_attention_with_kv_cache = _attend
gdn_attention.cpu_gdn_attention_core = _gated_delta_rule
