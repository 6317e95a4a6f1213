"""Letting vLLM's serving code answer a request of which another engine has made a part.

The stored tokens pass through the output processor as if the engine had just made them, so the text, the stop strings
and the parsers see the whole sample. The engine gets them as part of the prompt.
"""

import copy
import itertools
from collections import deque
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.outputs import LogprobsLists

from rollq_schemas.results import Rollout
from rollq_worker.engines.base import Stored, derive_seed

# These tell output tokens from prompt tokens, or give something that a checkpoint does not hold.
_NOT_CONTINUED = (
    *("structured_outputs", "presence_penalty", "frequency_penalty", "bad_words", "repetition_detection"),
    *("extra_args", "logprob_token_ids", "trace_decode_token_ids"),
)
_UNOPENED = "a sibling that has yet to be added"


def can_continue(core_request: Any, model_config: Any) -> bool:
    params = core_request.sampling_params
    if core_request.mm_features or core_request.prompt_embeds is not None or model_config.return_sampling_mask:
        return False
    is_plain = params.prompt_logprobs is None and params.thinking_token_budget is None and params.logprobs != -1
    return is_plain and not any(getattr(params, name) for name in _NOT_CONTINUED)


def expect_siblings(state: Any) -> None:
    """vLLM may add a request's samples one by one, and would take it for finished once those so far are."""
    if (parent := state.parent_req) is not None:
        is_last = state.request_index == parent.n - 1
        (parent.child_requests.discard if is_last else parent.child_requests.add)(_UNOPENED)


def replay(llm: Any, state: Any, core_request: Any, stored: Stored) -> None:
    """`core_request` has its state in the output processor, and has yet to be sent to the engine."""
    rollout, count = stored.rollout, stored.rollout.token_count
    cuts = [0, *(step for step in stored.steps if step < count), count]
    processor = llm.output_processor
    # Without a collector the outputs are returned one by one, and not merged. A trace would need the engine's times.
    collector, is_tracing = state.queue, processor.tracing_enabled
    state.queue, processor.tracing_enabled = None, False
    try:
        steps = (_process(processor, core_request.request_id, rollout, *step) for step in itertools.pairwise(cuts))
        _put_ahead(collector, [output for processed in steps for output in processed.request_outputs])
    finally:
        state.queue, processor.tracing_enabled, state.is_prefilling = collector, is_tracing, True
    if rollout.finish_reason != "abort":
        core_request.abort_immediately = True
        return
    params = core_request.sampling_params = copy.copy(core_request.sampling_params)
    core_request.prompt_token_ids = [*core_request.prompt_token_ids, *rollout.token_ids.tolist()]
    params.max_tokens, params.min_tokens = params.max_tokens - count, max(0, params.min_tokens - count)
    if params.seed is not None:
        # The same seed would replay the random numbers of the sample's first tokens.
        params.seed = derive_seed(params.seed, count, "segment")


def _process(processor: Any, request_id: str, rollout: Rollout, start: int, end: int) -> Any:
    ids, logprobs = rollout.token_ids[start:end, None], rollout.logprobs[start:end, None]
    if (top := rollout.top_logprobs) is not None:
        ids, logprobs = np.hstack([ids, top.token_ids[start:end]]), np.hstack([logprobs, top.logprobs[start:end]])
    # The routes that are continued do not show a token's rank. The detokeniser finds a stop string by itself.
    ends = end == rollout.token_count and rollout.finish_reason != "abort" and not isinstance(rollout.stop_reason, str)
    step = EngineCoreOutput(
        request_id=request_id,
        new_token_ids=rollout.token_ids[start:end].tolist(),
        finish_reason=FinishReason[rollout.finish_reason.upper()] if ends else None,
        stop_reason=rollout.stop_reason if ends else None,
    )
    ranks = np.full(end - start, ids.shape[1])
    # From 0.36, the logprobs of all the outputs of a step travel in one array beside them.
    if hasattr(EngineCoreOutput, "new_logprobs"):
        step.new_logprobs = LogprobsLists(ids, logprobs, ranks)
        processed = processor.process_outputs([step])
    else:
        processed = processor.process_outputs([step], packed_logprobs=LogprobsLists(ids, logprobs, ranks, [0]))
    return processed


def _put_ahead(collector: Any, outputs: list[Any]) -> None:
    take = type(collector).get_nowait
    backlog = vars(collector).setdefault("rollq_backlog", deque())
    backlog.extend([*filter(None, [take(collector)]), *outputs])
    collector.get_nowait = lambda: backlog.popleft() if backlog else take(collector)
