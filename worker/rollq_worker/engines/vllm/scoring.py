"""Scoring given tokens: one pass over the row with vLLM's prompt logprobs, which are never processed.

That pass can leave gaps. vLLM takes no prompt that fills the context, so such a row's last token is not in it. And
before 0.34 it reports only the likeliest ids, not named ones. Each gap is filled by a request for the token after a
prefix of the row, with no sampling settings, which the prefix cache makes cheap.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind
from vllm.v1.request import Request as CoreRequest

from rollq_schemas.results import NO_TOKENS, Logprobs, Rollout, Timing, Tokens, TopLogprobs
from rollq_schemas.runtime.tasks import off_loop
from rollq_worker.engines.base import EngineInfo, Request
from rollq_worker.engines.vllm import patches
from rollq_worker.engines.vllm.generation import translated

Add = Callable[[Request, Any], Awaitable[Any]]

_NOTHING = Rollout(token_ids=NO_TOKENS, logprobs=NO_TOKENS.view(np.float32))
# Where ids cannot be named, they are looked for among so many of the likeliest.
_SEARCHED = 512
_GAPS_AT_ONCE = 8


class _Aborted(Exception):
    pass


class ScoringGeneration:
    """Its requests run while `outcome` is awaited."""

    def __init__(self, llm: Any, add: Add, request: Request, info: EngineInfo) -> None:
        assert request.scoring is not None
        self._llm, self._add, self._request, self._info = llm, add, request, info
        self._positions, self._k = request.scoring.positions(), request.scoring.top_k
        self._named = request.scoring.named_ids()
        # Each row of these holds the scored token, and then the k others.
        self._ids = np.zeros((len(self._positions), 1 + self._k), np.int32)
        self._ids[:, 0], self._ids[:, 1:] = request.prompt[self._positions], 0 if self._named is None else self._named
        self._logprobs = np.full(self._ids.shape, -np.inf, np.float32)
        self._is_scored = np.zeros(len(self._positions), bool)
        self._cached_tokens = 0
        self._running: set[str] = set()
        self._is_aborted = False

    def count(self) -> int:
        return int(np.count_nonzero(self._is_scored))

    def peek(self, start: int) -> Rollout:
        """No part is stored, so a job that is requeued gets all its scores from one set of weights."""
        return _NOTHING

    def stop(self) -> list[str]:
        """Make no further request. Returns the ids of those that are to be aborted."""
        self._is_aborted = True
        return list(self._running)

    async def outcome(self) -> Rollout:
        clock = asyncio.get_running_loop().time
        began = clock()
        try:
            await self._pass_over_the_row()
            gaps = np.flatnonzero(~self._is_scored).tolist()
            for first in range(0, len(gaps), _GAPS_AT_ONCE):
                await asyncio.gather(*map(self._fill_gap, gaps[first : first + _GAPS_AT_ONCE]))
        except _Aborted:
            return _NOTHING
        top_ids = self._ids[:, 1:] if self._named is None else self._named[:0]
        return replace(
            Rollout(token_ids=self._ids[:, 0], logprobs=self._logprobs[:, 0], finish_reason="length"),
            top_logprobs=TopLogprobs(top_ids, self._logprobs[:, 1:]) if self._k else None,
            timing=Timing(total=clock() - began),
            cached_tokens=self._cached_tokens,
        )

    async def _pass_over_the_row(self) -> None:
        length = min(len(self._request.prompt), self._info.context - 1)
        if not (count := int(np.count_nonzero(self._positions < length))):
            return
        # The logits at one position score the token at the next.
        rows, named = self._positions[:count] - 1, None if self._named is None else self._named[:count]
        params = self._params(length, prompt_logprobs=self._k if named is None else 0)
        if hasattr(CoreRequest, "get_prefix_cache_hit_limit"):
            params.prompt_logprob_start, params.skip_reading_prefix_cache = int(rows[0]), False
            rows = rows - rows[0]
            if named is not None:
                table = np.full((length - 1 - params.prompt_logprob_start, self._k), -1, np.int32)
                table[rows] = np.where(self._is_known(named), named, -1)
                params.prompt_logprob_token_ids = table
        elif named is not None:
            params.prompt_logprobs = min(max(_SEARCHED, self._k), self._info.vocab_size)
        final, ids, logprobs = await self._ask(length, params)
        self._cached_tokens = final.num_cached_tokens or 0
        if len(ids) != length - self._positions[0] + rows[0] or (ids[rows, 0] != self._ids[:count, 0]).any():
            raise RuntimeError("vLLM gave the logprobs of other tokens than those that it was to score")
        if named is None:
            self._ids[:count], self._logprobs[:count], self._is_scored[:count] = ids[rows], logprobs[rows], True
        elif (at_named := getattr(final, "prompt_token_id_logprobs", None)) is not None:
            self._logprobs[:count], self._is_scored[:count] = np.hstack([logprobs[rows], at_named[rows]]), True
        else:
            await off_loop(ids.nbytes, self._look_up, slice(count), ids[rows], logprobs[rows])

    async def _fill_gap(self, index: int) -> None:
        length, wanted = int(self._positions[index]), self._ids[index, : 1 if self._named is None else None]
        asks: list[dict[str, Any]] = [{"logprobs": self._k}] if self._named is None else []
        if getattr(self._llm.vllm_config, "use_v2_model_runner", True):
            known = np.unique(wanted[self._is_known(wanted)]).tolist()
            parts = (known[at : at + MAX_LOGPROB_TOKEN_IDS] for at in range(0, len(known), MAX_LOGPROB_TOKEN_IDS))
            asks += ({"logprobs": len(part), "logprob_token_ids": part} for part in parts)
        else:
            # In the V1 runner, named ids would replace the likeliest ones of every other request in the batch.
            asks = [{"logprobs": self._info.vocab_size}]
        answers = [(await self._ask(length, self._params(length, **ask)))[1:] for ask in asks]
        ids, logprobs = (np.hstack(parts) for parts in zip(*answers, strict=True))
        if self._named is None:
            self._ids[index, 1:] = ids[0, 1 : 1 + self._k]
        self._look_up(slice(index, index + 1), ids, logprobs)
        if not self._is_scored[index]:
            raise RuntimeError("vLLM left out logprobs that it was asked for")

    def _look_up(self, rows: slice, ids: Tokens, logprobs: Logprobs) -> None:
        """Take the logprobs of these rows' ids from an answer that has ids of its own in each row."""
        wanted, is_known = self._ids[rows], self._is_known(self._ids[rows])
        offsets = np.arange(len(ids), dtype=np.int64)[:, None] << 32
        order = np.argsort(keys := (offsets + ids).ravel())
        places = order[np.searchsorted(keys, offsets + wanted, sorter=order).clip(max=len(keys) - 1)]
        self._logprobs[rows] = np.where(is_known, logprobs.ravel()[places], -np.inf)
        self._is_scored[rows] = ((keys[places] == offsets + wanted) | ~is_known).all(axis=1)

    def _is_known(self, ids: Tokens) -> NDArray[np.bool_]:
        """A student whose vocabulary is padded further may name ids to which this model gives no probability."""
        return (ids >= 0) & (ids < self._info.vocab_size)

    def _params(self, length: int, **asked: Any) -> Any:
        return patches.ManyLogprobs(
            max_tokens=1,
            # An engine that returns sampling masks needs a `top_k`.
            top_k=self._info.vocab_size if self._info.sampling_masks else 0,
            detokenize=False,
            routed_experts_prompt_start=length,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
            **asked,
        )

    async def _ask(self, length: int, params: Any) -> tuple[Any, Tokens, Logprobs]:
        """vLLM's output for a prefix of the row, and the ids and logprobs that `params` ask for."""
        if self._is_aborted:
            raise _Aborted
        request = self._request._replace(prompt=self._request.prompt[:length], media=_cut(self._request.media, length))
        collector = await self._add(request, params)
        self._running.add(id := collector.request_id)
        arrays = patches.keep_logprobs_packed(self._llm.output_processor.request_states[id], params)
        with translated(judging_a_job=True):
            if self._is_aborted:
                await self._llm.abort([id], internal=True)
            final = await collector.get()
        self._running.discard(id)
        if final.outputs[0].finish_reason == "abort":
            raise _Aborted
        if not arrays:
            raise RuntimeError("vLLM ended the request without logprobs; its own log says why")
        # vLLM makes all rows of a step as wide as the widest request's.
        width = 1 + (params.logprobs if params.prompt_logprobs is None else params.prompt_logprobs)
        return final, arrays[0][:, :width], arrays[1][:, :width]


def _cut(media: Any, length: int) -> Any:
    """The engine's input for the images that lie in the first `length` tokens."""
    if media is None:
        return None
    counts = {kind: sum(one.offset < length for one in places) for kind, places in media["mm_placeholders"].items()}
    fields = ("mm_kwargs", "mm_hashes", "mm_placeholders")
    cut = {field: {kind: media[field][kind][:count] for kind, count in counts.items()} for field in fields}
    return {**media, **cut, "prompt_token_ids": media["prompt_token_ids"][:length]}
