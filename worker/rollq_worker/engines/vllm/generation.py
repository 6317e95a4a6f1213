"""One sample inside vLLM, read from the state that its output processor keeps in this process.

rollq's own requests are `FINAL_ONLY`, which costs least per token and gives no output until the end. Streaming them
would cost work at every step, and with a `stream_interval` would not give the exact token at which weights change.
"""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from msgspec.structs import replace
from vllm.exceptions import VLLMClientError
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.exceptions import EngineDeadError

from rollq_schemas.results import Logprobs, Rollout, SamplingMask, Speculation, Timing, TopLogprobs
from rollq_schemas.text import describe
from rollq_worker.engines.base import EngineDead, Rejected, Request
from rollq_worker.engines.vllm import patches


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


class _Generation:
    """The detokeniser holds `earlier` tokens from another engine before this one's own."""

    _resumed: int
    """How many tokens the sample had before it came here, whether or not the detokeniser holds them."""

    def __init__(self, state: Any, params: Any, earlier: int) -> None:
        self._state, self._earlier = state, earlier
        self._top = 0 if params.logprob_token_ids else max(0, params.logprobs)
        if params.stop:
            patches.stop_at_the_first_match(state.detokenizer)

    @property
    def is_running(self) -> bool:
        raise NotImplementedError

    def count(self) -> int:
        return int(self._state.detokenizer.num_output_tokens()) - self._earlier

    def peek(self, start: int) -> Rollout:
        return self._between(start, max(start, self.count() - (not self.is_running)))

    def _between(self, start: int, end: int) -> Rollout:
        tokens = self._state.detokenizer.output_token_ids[self._earlier + start : self._earlier + end]
        logprobs, top = self._logprobs(start, tokens)
        return Rollout(token_ids=np.array(tokens, np.int32), logprobs=logprobs, top_logprobs=top)

    def _logprobs(self, start: int, tokens: list[int]) -> tuple[Logprobs, TopLogprobs | None]:
        raise NotImplementedError

    async def _ended(self, output: Any, text: str | None, rows: int | None, mask: list[list[int]] | None) -> Rollout:
        """`output` is vLLM's last one for the sample. `rows` of experts, if any are wanted, precede this engine's."""
        state, tokens, experts = self._state, self.count(), None if rows is None else output.routed_experts
        if experts is not None and rows is not None and isinstance(output.stop_reason, str):
            # The step that completed the stop string may have computed further rows.
            experts = experts[: rows + tokens - 1]
        rollout = replace(
            self._between(0, tokens),
            experts=experts,
            text=text,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            timing=_timing(state.stats, tokens),
            cached_tokens=state.num_cached_tokens or 0,
            sampling_mask=_mask(mask[:tokens]) if mask else None,
            speculation=_speculation(output.spec_decode_metrics),
        )
        # The flags cover the whole sample, so one that was cut short gets them where it ends.
        if (mark := getattr(state, "rollq_mark", None)) and output.finish_reason in ("stop", "length"):
            rollout = await mark(rollout, self._resumed)
        return rollout


class VllmGeneration(_Generation):
    """A sample that rollq has started itself."""

    def __init__(self, llm: Any, request: Request, params: Any, collector: Any) -> None:
        self.id: str = collector.request_id
        self._request, self._collector, self._states = request, collector, llm.output_processor.request_states
        self._switches: set[int] = set()
        self._resumed = len(request.earlier)
        state, earlier = self._states[self.id], len(request.earlier) if params.detokenize else 0
        patches.skip_logprob_texts(state)
        if earlier:
            patches.replace_detokenizer(state, self._with_earlier_text(llm.output_processor.tokenizer, state, params))
        super().__init__(state, params, earlier)

    @property
    def is_running(self) -> bool:
        return self.id in self._states

    def note_new_weights(self) -> None:
        self._switches.add(self.count())

    async def outcome(self) -> Rollout:
        with translated(judging_a_job=True):
            final = await self._collector.get()
        request, output, k = self._request, final.outputs[0], self._request.sampling.prompt_logprobs
        if output.finish_reason == "error":
            if request.sampling.structured_outputs:
                raise Rejected("invalid_job", "vLLM could not compile or follow structured_outputs; check it")
            raise RuntimeError("vLLM ended the request with an error; its own log says why")
        self._check_switches(output)
        text = output.text if request.text and output.finish_reason != "abort" else None
        given, start = len(request.prompt) + len(request.earlier), request.experts_start
        mask = output.sampling_mask and output.sampling_mask.token_ids
        rollout = await self._ended(output, text, None if start is None else given - start, mask)
        scores, top = (None, None) if k is None or not self.count() else _flat(final.prompt_logprobs, 0, given - 1, k)
        return replace(
            rollout, prompt_logprobs=scores, prompt_top_logprobs=top, kv_transfer_params=final.kv_transfer_params
        )

    def _logprobs(self, start: int, tokens: list[int]) -> tuple[Logprobs, TopLogprobs | None]:
        return _flat(self._state.logprobs_processor.logprobs, start, start + len(tokens), self._top)

    def _with_earlier_text(self, tokenizer: Any, state: Any, params: Any) -> Any:
        """A detokeniser that has read the earlier tokens, so that the text is whole and a stop may begin among them."""
        request, whole = self._request, copy.copy(params)
        whole.min_tokens = request.sampling.min_tokens
        origin = SimpleNamespace(
            request_id=self.id, sampling_params=whole, prompt_token_ids=request.prompt.tolist(), prompt_embeds=None
        )
        detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, origin)
        for token in [*request.earlier.tolist(), *state.detokenizer.output_token_ids]:
            detokenizer.update([token], False)
        return detokenizer

    def _check_switches(self, output: Any) -> None:
        """From 0.32, vLLM too reports the tokens at which the weights changed."""
        if (spans := getattr(output, "weight_versions", None)) is None:
            return
        reported = {span.start - self._earlier for span in spans}
        if any(0 < at < self.count() for at in reported ^ self._switches):
            raise RuntimeError(f"vLLM changed weights at the tokens {sorted(reported)}, not {sorted(self._switches)}")


class ServedGeneration(_Generation):
    """A sample that vLLM's serving code has started, whatever that takes from its outputs."""

    def __init__(self, state: Any, params: Any, earlier: int, experts_start: int | None) -> None:
        super().__init__(state, params, earlier)
        self.id: str = (state.parent_req or state).request_id
        """The samples of one prompt share this, and are aborted together."""
        self._resumed = earlier
        self._rows = None if experts_start is None else len(state.prompt_token_ids) + earlier - experts_start
        self._last_output: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._mask: list[list[int]] = []
        patches.on_each_output(state, self._note)

    @property
    def is_running(self) -> bool:
        return not self._last_output.done()

    async def outcome(self) -> Rollout:
        output = await self._last_output
        return await self._ended(output, getattr(self._state.detokenizer, "output_text", None), self._rows, self._mask)

    def _note(self, output: Any) -> None:
        if output.sampling_mask is not None:
            # A stream's outputs each hold their own rows. Otherwise the last one holds all.
            self._mask += output.sampling_mask.token_ids
        if output.finish_reason and self.is_running:
            # It is copied, because the experts are taken out of it before the serving code gets it.
            self._last_output.set_result(copy.copy(output))

    def _logprobs(self, start: int, tokens: list[int]) -> tuple[Logprobs, TopLogprobs | None]:
        """A position holds the sampled token first, and then those of the k likeliest that are others."""
        first, k = self._earlier + start, self._top
        positions = [self._state.logprobs_processor.logprobs[at] for at in range(first, first + len(tokens))]
        chosen = np.array(
            [position[token].logprob for position, token in zip(positions, tokens, strict=True)], np.float32
        )
        if k == 0:
            return chosen, None
        rows = [
            [*position.items()][1:] if len(position) > k else sorted(position.items(), key=lambda item: item[1].rank)
            for position in positions
        ]
        ids = np.array([[token for token, _ in row] for row in rows], np.int32)
        logprobs = np.array([[entry.logprob for _, entry in row] for row in rows], np.float32)
        return chosen, TopLogprobs(ids.reshape(-1, k), logprobs.reshape(-1, k))


def _flat(flat: Any, start: int, end: int, k: int) -> tuple[Logprobs, TopLogprobs | None]:
    """Read the positions `start` to `end` of flat logprobs. Each holds the chosen token, and then the k likeliest."""
    first, last = start * (k + 1), end * (k + 1)
    values = np.array(flat.logprobs[first:last], np.float32)
    if k == 0:
        return values, None
    values, ids = values.reshape(-1, k + 1), np.array(flat.token_ids[first:last], np.int32).reshape(-1, k + 1)
    return values[:, 0], TopLogprobs(ids[:, 1:], values[:, 1:])


def _mask(rows: list[list[int]]) -> SamplingMask:
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return SamplingMask(np.fromiter(itertools.chain.from_iterable(rows), np.int32), offsets)


def _speculation(drafts: Any) -> Speculation | None:
    if drafts is None:
        return None
    # The histogram counts steps by how many draft tokens they accepted.
    return Speculation(drafts.num_draft_tokens, sum(count * steps for count, steps in enumerate(drafts.histogram)))


def _timing(stats: Any, tokens: int) -> Timing:
    if stats is None or tokens == 0:
        return Timing()
    decoding = stats.last_token_ts - stats.first_token_ts
    return Timing(
        engine_queue=max(0.0, stats.scheduled_ts - stats.queued_ts),
        first_token=stats.first_token_latency,
        between_tokens=decoding / (tokens - 1) if tokens > 1 else None,
        total=stats.first_token_latency + decoding,
    )
