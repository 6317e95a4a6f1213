"""Every change that rollq makes to vLLM's code or to its objects.

A patch is here only because vLLM has no public way to do the same. Its docstring gives the reason, and names a test
that covers it. No other file assigns to an object of vLLM's, except to the flags and requests that rollq passes
in and to the outputs that it passes on. `tests/unit/test_vllm_patches.py` checks both rules.
"""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.loggers import PrometheusStatLogger

from rollq_worker.engines.vllm.tracing import IS_PACKING_A_COPY

_MISSING_SIBLING = "a sibling that has yet to be added"
_is_reloading = ContextVar("rollq_is_reloading", default=False)
IN_A_WEIGHT_LOADER = ContextVar("rollq_in_a_weight_loader", default=False)
"""True while a layerwise reload records a weight loader's call, which it repeats once the layer has memory."""


# These patches apply in the worker's own process, to the engine's client and to the HTTP application.


def drop_prometheus(llm: Any) -> None:
    """vLLM always adds this logger, and would update its metrics at every step with nobody to read them.

    Test: test_without_metrics_only_the_other_loggers_stay
    """
    manager = llm.logger_manager
    manager.stat_loggers[:] = [one for one in manager.stat_loggers if not isinstance(one, PrometheusStatLogger)]


def forget_adapter_metrics(llm: Any) -> None:
    """vLLM makes a time series for each set of adapters that it has ever run, and drops none.

    Test: test_the_metrics_of_evicted_adapters_go
    """
    manager = llm.logger_manager
    for prometheus in manager.stat_loggers:
        if isinstance(prometheus, PrometheusStatLogger):
            prometheus.gauge_lora_info.clear()


def add_a_stand_in_server(app: Any) -> None:
    """vLLM's handler of engine errors tells its server to exit. Without one it hides the error behind its own.

    Test: test_an_engine_error_is_answered_with_its_own_cause
    """
    app.state.server = SimpleNamespace()


def keep_system_messages_in_place(app: Any, llm: Any, template: str | None) -> None:
    """vLLM 0.30 looks only at `--chat-template` to see if a system message of Anthropic's may stay where it is.

    Without that flag it moves them all to the top, so each new one would rewrite an episode's history.

    Test: test_a_system_message_in_the_middle_stays_there_if_the_template_allows
    """
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    if hasattr(AnthropicServingMessages, "_should_merge_inline_system"):
        return
    # vLLM's choice stands for a model that has no such route, or a template that fails its probe in a new way.
    with contextlib.suppress(Exception):
        must_move = AnthropicServingMessages._detect_merge_inline_system(
            template or llm.renderer.tokenizer.chat_template
        )
        app.state.anthropic_serving_messages._merge_inline_system = must_move


def set_adapter_name(app: Any, name: str, *, is_known: bool) -> None:
    """vLLM accepts and echoes only the names of adapters that it has loaded itself, so it gets a stub under that name.

    Test: test_tokenize_and_a_model_that_names_an_adapter
    """
    known = app.state.openai_serving_models.lora_requests
    if is_known:
        known.setdefault(name, LoRARequest(lora_name=name, lora_int_id=1, lora_path=name))
    else:
        known.pop(name, None)


def on_each_request(llm: Any, callback: Callable[[Any, Any], None]) -> None:
    """The serving code shows no sample's state. `callback` gets the core request and its state, before the engine does.

    Test: test_a_two_turn_chat_leaves_rollouts_that_match_transformers
    """
    processor = llm.output_processor
    add_request = processor.add_request

    def add_and_tell(core_request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(core_request, *args, **kwargs)
        callback(core_request, processor.request_states[core_request.request_id])

    processor.add_request = add_and_tell


def around_each_prompt(renderer: Any, wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """The engine's input no longer has a prompt's images. `wrapper` gets the prompt, and the call that processes it.

    Test: test_a_job_returns_the_images_that_the_model_saw
    """
    process = renderer.process_for_engine_async

    def wrapped(prompt: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(prompt, partial(process, prompt, *args, **kwargs))

    renderer.process_for_engine_async = wrapped


def on_each_output(state: Any, callback: Callable[[Any], None]) -> None:
    """The serving code may learn of a sample's end only with its last sibling's. `callback` gets each output at once.

    Test: test_a_two_turn_chat_leaves_rollouts_that_match_transformers
    """
    make_output = state._new_completion_output

    def make_and_tell(*args: Any, **kwargs: Any) -> Any:
        callback(output := make_output(*args, **kwargs))
        if output.finish_reason:
            # This function refers to the state, which would otherwise wait for the cycle collector.
            del state._new_completion_output
        return output

    state._new_completion_output = make_and_tell


def skip_logprob_texts(state: Any) -> None:
    """vLLM would decode every token a second time, to label its logprob.

    Test: test_logprobs_are_kept_without_their_texts
    """
    state.logprobs_processor.tokenizer = None


class ManyLogprobs(SamplingParams):  # type: ignore[misc]
    """`--max-logprobs` keeps an API request from asking for the whole vocabulary. A trainer's jobs have rollq's limit.

    Test: test_a_teacher_gives_its_top_256_and_those_of_the_student
    """

    def _validate_logprobs(self, model_config: Any) -> None:
        unlimited = copy.copy(model_config)
        unlimited.max_logprobs = -1
        SamplingParams._validate_logprobs(self, model_config=unlimited)


class _PackedLogprobs(LogprobsProcessor):  # type: ignore[misc]
    rollq_arrays: list[Any]

    def _update_sample_logprobs(self, lists: Any) -> None:
        self.rollq_arrays += lists[:2]

    def _update_prompt_logprobs(self, tensors: Any) -> None:
        self.rollq_arrays += (tensor.numpy() for tensor in tensors[:2])


def keep_logprobs_packed(state: Any, params: Any) -> list[Any]:
    """vLLM would make Python objects of every entry. The list gets the engine's arrays of ids and logprobs instead.

    Test: test_a_teacher_gives_its_top_256_and_those_of_the_student
    """
    packed = state.logprobs_processor = _PackedLogprobs.from_new_request(None, SimpleNamespace(sampling_params=params))
    packed.rollq_arrays = arrays = list[Any]()
    return arrays


def mark_when_finished(state: Any, mark: Callable[..., Any]) -> None:
    """Only the core request says how a sample is narrowed, and its state is all that both kinds of generation get.

    Test: test_only_real_choices_of_a_grammar_are_in_the_loss
    """
    state.rollq_mark = mark


def replace_detokenizer(state: Any, detokenizer: Any) -> None:
    """vLLM takes a requeued sample's earlier tokens for its prompt, and would leave them out of the text and the stops.

    Test: test_a_handed_back_rollout_goes_on_with_its_text_and_its_stop_string
    """
    state.detokenizer = detokenizer


def stop_at_the_first_match(detokenizer: Any) -> None:
    """Given several tokens in a step, vLLM before 0.32 keeps those past a stop string. So it gets them one at a time.

    Test: test_a_stop_string_in_a_step_of_several_tokens_ends_the_tokens_there
    """
    if hasattr(OutputProcessor, "_trim_surplus_tokens"):
        return
    update = detokenizer.update

    def one_by_one(token_ids: list[int], stop_terminated: bool) -> str | None:
        for count, token in enumerate(token_ids, 1):
            if stop := update([token], stop_terminated and count == len(token_ids)):
                return str(stop)
        return None

    detokenizer.update = one_by_one


def expect_siblings(state: Any) -> None:
    """vLLM adds a request's samples one by one, and would take it for finished if the first ones were stored whole.

    Test: test_samples_that_had_ended_are_kept_and_the_others_go_on
    """
    if (parent := state.parent_req) is not None:
        is_last = state.request_index == parent.n - 1
        (parent.child_requests.discard if is_last else parent.child_requests.add)(_MISSING_SIBLING)


@contextlib.contextmanager
def replaying(processor: Any, state: Any) -> Iterator[list[Any]]:
    """vLLM merges the outputs that wait for a reader, and a replayed stream must repeat its events one by one.

    In this block the processor returns the request's outputs. Those added to the list are read first, and unmerged.

    Test: test_a_streamed_chat_goes_on_after_a_handover
    """
    collector, is_tracing = state.queue, processor.tracing_enabled
    outputs: list[Any] = []
    # A trace would need the engine's times, which a stored token lacks.
    state.queue, processor.tracing_enabled = None, False
    try:
        yield outputs
    finally:
        state.queue, processor.tracing_enabled, state.is_prefilling = collector, is_tracing, True
    take = type(collector).get_nowait
    backlog = vars(collector).setdefault("rollq_backlog", deque())
    backlog.extend([*filter(None, [take(collector)]), *outputs])
    collector.get_nowait = lambda: backlog.popleft() if backlog else take(collector)


def continue_request(core_request: Any, tokens: list[int], params: Any) -> None:
    """The engine must take replayed tokens as part of the prompt, while the serving code counts them as output.

    Test: test_a_streamed_chat_goes_on_after_a_handover
    """
    core_request.prompt_token_ids = [*core_request.prompt_token_ids, *tokens]
    core_request.sampling_params = params


def end_request(core_request: Any) -> None:
    """vLLM sends every request on to the engine, even one whose stored tokens have already ended it.

    Test: test_samples_that_had_ended_are_kept_and_the_others_go_on
    """
    core_request.abort_immediately = True


# These patches apply in the process of each rank. Their imports are local, to keep vLLM's layers out of the worker's.


def watch_loads(on_model: Callable[[Any], object]) -> None:
    """vLLM has no hook between building a model and loading it. Call this first, and `on_model` runs at that point.

    Test: test_every_family_survives_a_broken_load_and_takes_the_same_bits_from_rounded_tensors
    """
    from vllm.model_executor.model_loader import base_loader
    from vllm.model_executor.model_loader.reload import layerwise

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
    from vllm.model_executor.model_loader import base_loader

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
    from vllm.model_executor.model_loader.reload import layerwise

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
