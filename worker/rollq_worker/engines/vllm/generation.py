"""One request inside vLLM.

Requests are `FINAL_ONLY`, which costs least per token. Progress, checkpoints and the exact token at
which weights change are read from the state that vLLM's output processor keeps in this process.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.exceptions import VLLMClientError
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import OutputProcessor

from rollq_schemas.results import Logprobs, Rollout, SamplingMask, Speculation, Timing, TopLogprobs
from rollq_schemas.text import describe
from rollq_worker.engines.base import EngineDead, Rejected, Request


@contextlib.contextmanager
def translated(*, judging_a_job: bool = False) -> Iterator[None]:
    """Turn vLLM's errors into those of the engine contract."""
    try:
        yield
    except EngineDeadError as error:
        raise EngineDead("vLLM's engine process died; its own log above says why") from error
    except (VLLMClientError, ValueError) as error:
        if not judging_a_job:
            raise
        raise Rejected("invalid_job", f"vLLM refuses it: {describe(error)}") from error


def read_logprobs(flat: Any, start: int, end: int, k: int) -> tuple[Logprobs, TopLogprobs | None]:
    """Read the positions `start` to `end`. Each holds the chosen token, and then the k likeliest."""
    first, last = start * (k + 1), end * (k + 1)
    values = np.array(flat.logprobs[first:last], np.float32)
    if k == 0:
        return values, None
    values, ids = values.reshape(-1, k + 1), np.array(flat.token_ids[first:last], np.int32).reshape(-1, k + 1)
    return values[:, 0], TopLogprobs(ids[:, 1:], values[:, 1:])


def stop_at_the_first_match(detokenizer: Any) -> None:
    """Feed tokens one at a time. Given several in a step, vLLM before 0.32 keeps those past a stop string."""
    if hasattr(OutputProcessor, "_trim_surplus_tokens"):
        return
    update = detokenizer.update

    def one_by_one(token_ids: list[int], stop_terminated: bool) -> str | None:
        for count, token in enumerate(token_ids, 1):
            if stop := update([token], stop_terminated and count == len(token_ids)):
                return str(stop)
        return None

    detokenizer.update = one_by_one


class VllmGeneration:
    def __init__(self, llm: Any, request: Request, params: Any, collector: Any, rank: int | None) -> None:
        self.id: str = collector.request_id
        self.rank = rank
        self._switches: set[int] = set()
        self._request = request
        self._collector = collector
        self._states = llm.output_processor.request_states
        self._state = self._states[self.id]
        self._offset = 0
        # Otherwise vLLM decodes every token a second time, to label its logprob.
        self._state.logprobs_processor.tokenizer = None
        if params.detokenize and len(request.earlier):
            self._resume_text(llm.output_processor.tokenizer, params)
        if params.stop:
            stop_at_the_first_match(self._state.detokenizer)

    def _resume_text(self, tokenizer: Any, params: Any) -> None:
        """Replay the earlier tokens, so that the text is whole and a stop string may begin among them."""
        request, whole = self._request, copy.copy(params)
        whole.min_tokens = request.sampling.min_tokens
        origin = SimpleNamespace(
            request_id=self.id, sampling_params=whole, prompt_token_ids=request.prompt.tolist(), prompt_embeds=None
        )
        detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, origin)
        for token in [*request.earlier.tolist(), *self._state.detokenizer.output_token_ids]:
            detokenizer.update([token], False)
        self._state.detokenizer, self._offset = detokenizer, len(request.earlier)

    @property
    def is_running(self) -> bool:
        return self.id in self._states

    def note_new_weights(self) -> None:
        self._switches.add(self.count())

    def _check_switches(self, output: Any, tokens: int) -> None:
        if (spans := getattr(output, "weight_versions", None)) is None:
            return
        reported = {span.start - self._offset for span in spans}
        if any(0 < at < tokens for at in reported ^ self._switches):
            raise RuntimeError(f"vLLM changed weights at the tokens {sorted(reported)}, not {sorted(self._switches)}")

    def count(self) -> int:
        return int(self._state.detokenizer.num_output_tokens()) - self._offset

    def peek(self, start: int) -> Rollout:
        end = max(start, self.count() - (not self.is_running))
        tokens = self._state.detokenizer.output_token_ids[self._offset + start : self._offset + end]
        flat = self._state.logprobs_processor.logprobs
        logprobs, top = read_logprobs(flat, start, end, self._request.sampling.logprobs)
        return Rollout(token_ids=np.array(tokens, np.int32), logprobs=logprobs, top_logprobs=top)

    async def outcome(self) -> Rollout:
        with translated(judging_a_job=True):
            final = await self._collector.get()
        request, output = self._request, final.outputs[0]
        if output.finish_reason == "error":
            if request.sampling.structured_outputs:
                raise Rejected("invalid_job", "vLLM could not compile or follow structured_outputs; check it")
            raise RuntimeError("vLLM ended the request with an error; its own log says why")
        tokens = np.array(output.token_ids[self._offset :], np.int32)
        self._check_switches(output, len(tokens))
        logprobs, top = read_logprobs(output.logprobs, 0, len(tokens), request.sampling.logprobs)
        scores, top_scores = None, None
        if request.sampling.prompt_logprobs is not None and len(tokens):
            scored = len(request.prompt) - 1
            scores, top_scores = read_logprobs(final.prompt_logprobs, 0, scored, request.sampling.prompt_logprobs)
        return Rollout(
            token_ids=tokens,
            logprobs=logprobs,
            top_logprobs=top,
            experts=self._experts(output, len(tokens)),
            text=output.text if request.text and output.finish_reason != "abort" else None,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            timing=read_timing(final.metrics, len(tokens)),
            cached_tokens=final.num_cached_tokens or 0,
            sampling_mask=output.sampling_mask and read_mask(output.sampling_mask.token_ids[: len(tokens)]),
            prompt_logprobs=scores,
            prompt_top_logprobs=top_scores,
            speculation=read_speculation(output.spec_decode_metrics),
            kv_transfer_params=final.kv_transfer_params,
        )

    def _experts(self, output: Any, tokens: int) -> Any:
        request, rows = self._request, output.routed_experts
        if request.experts_start is None or rows is None:
            return None
        if isinstance(output.stop_reason, str):
            # The step that completed the stop string may have computed further rows.
            return rows[: len(request.prompt) + len(request.earlier) + tokens - 1 - request.experts_start]
        return rows


def read_mask(rows: list[list[int]]) -> SamplingMask:
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return SamplingMask(np.fromiter(itertools.chain.from_iterable(rows), np.int32), offsets)


def read_speculation(drafts: Any) -> Speculation | None:
    if drafts is None:
        return None
    # The histogram counts steps by how many draft tokens they accepted.
    return Speculation(drafts.num_draft_tokens, sum(count * steps for count, steps in enumerate(drafts.histogram)))


def read_timing(stats: Any, tokens: int) -> Timing:
    if stats is None or tokens == 0:
        return Timing()
    decoding = stats.last_token_ts - stats.first_token_ts
    return Timing(
        engine_queue=max(0.0, stats.scheduled_ts - stats.queued_ts),
        first_token=stats.first_token_latency,
        between_tokens=decoding / (tokens - 1) if tokens > 1 else None,
        total=stats.first_token_latency + decoding,
    )
