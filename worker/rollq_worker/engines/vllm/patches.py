"""The changes that rollq makes to vLLM's code or objects in the worker's own process. `rank_patches` has the others.

A patch is here only because vLLM has no public way to do the same. Its docstring gives the reason, and names a test
that covers it. No other file assigns to an object of vLLM's, except to the flags and requests that rollq passes
in and to the outputs that it passes on. `tests/unit/test_vllm_patches.py` checks both rules.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.loggers import PrometheusStatLogger

_MISSING_SIBLING = "a sibling that has yet to be added"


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
