"""Which tokens of a finished sample a grammar or a thinking budget has narrowed, and which it has forced.

vLLM reports neither, and logprobs cannot tell: a token is also certain under a low temperature or top-k, and forced
text is uncertain where it has several spellings. So the sample goes once more through vLLM's own grammar code, which
gives the very masks that the engine applied.

A token is forced if it was the only one allowed, or if all allowed tokens spell text that had to come anyway.
"""

import asyncio
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from vllm.v1.request import Request as CoreRequest
from vllm.v1.structured_output import StructuredOutputManager

from rollq_schemas.results import Flags, Rollout
from rollq_schemas.text import describe

log = logging.getLogger("rollq")

# Forced text has few spellings, so a mask with more words that are not empty leaves a choice.
_FEW_WORDS = 64
# OpenAI's API bans a token with this bias, and takes no lower one.
_BARRING_BIAS = -100
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_POLL_SECONDS = 0.005
# Early releases keep the backend of their first grammar for all others, and the engine's first may have been another.
_CANNOT_FOLLOW = "a sample's grammar cannot be followed (%s), so its further tokens count as constrained and not forced"


def has_a_form(params: Any) -> bool:
    """A grammar or a trace starts with the output, so such a sample cannot go on from stored tokens."""
    return bool(params.structured_outputs or params.trace_decode_token_ids)


class Narrowing:
    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config
        # The manager fills one mask at a time.
        self._thread = ThreadPoolExecutor(1, "rollq-grammar")

    @cached_property
    def _grammars(self) -> "_Grammars":
        return _Grammars(self._config)

    async def marked(self, core_request: Any, rollout: Rollout, earlier: int) -> Rollout:
        """The flags also cover the `earlier` tokens of the sample, with which the request's prompt ends."""
        params, given = core_request.sampling_params, core_request.prompt_token_ids or []
        prompt, tokens = given[: len(given) - earlier], given[len(given) - earlier :] + rollout.token_ids.tolist()
        in_thread = asyncio.get_running_loop().run_in_executor
        constrained, forced = np.zeros((2, len(tokens)), bool)
        if params.structured_outputs:
            scheduled = await in_thread(self._thread, lambda: self._grammars.compile(core_request))
            # A grammar that is slow to compile must not hold up the thread.
            while not scheduled.structured_output_request.is_grammar_ready:
                await asyncio.sleep(_POLL_SECONDS)
            constrained, forced = await in_thread(self._thread, self._grammars.follow, scheduled, tokens)
        if params.thinking_token_budget is not None:
            forced |= await in_thread(self._thread, self._past_the_budget, prompt, tokens, params.thinking_token_budget)
        forced[: len(params.trace_decode_token_ids or ())] = True
        return replace(rollout, constrained=_if_any(constrained | forced), forced=_if_any(forced))

    def _past_the_budget(self, prompt: list[int], tokens: list[int], budget: int) -> Flags:
        """vLLM counts from the mark that began the reasoning, even in the prompt, and then forces the closing words."""
        reasoning = self._config.reasoning_config
        start, closing = reasoning.reasoning_start_token_ids, reasoning.reasoning_end_token_ids
        # The V1 runner knows only the forced end, and goes on counting at a second start.
        is_v2 = getattr(self._config, "use_v2_model_runner", True)
        end = reasoning.natural_reasoning_end_token_ids if is_v2 else closing
        row, forced, began = [*prompt, *tokens], np.zeros(len(tokens), bool), None
        for at, token in enumerate(row):
            if began is not None and at >= len(prompt):
                forced[at - len(prompt)] = at - began >= budget and token in closing
            if _ends_with(row, at, end):
                began = None
            elif _ends_with(row, at, start) and (began is None or is_v2 or at < len(prompt)):
                began = at + 1
        return forced


class _Grammars:
    """Its methods block, and only one thread may call them."""

    def __init__(self, vllm_config: Any) -> None:
        self._manager = StructuredOutputManager(vllm_config)
        self._size = vllm_config.model_config.get_vocab_size()
        vocabulary = self._manager.tokenizer.get_vocab()
        has_byte_tokens = "<0x41>" in vocabulary
        self._texts = {id: _as_bytes(piece) if has_byte_tokens else piece for piece, id in vocabulary.items()}
        """Each token's text, with one character for each byte."""
        self._token_of = {text: id for id, text in self._texts.items() if len(text) == 1}

    def compile(self, core_request: Any) -> Any:
        self._manager.grammar_init(scheduled := CoreRequest.from_engine_core_request(core_request, None))
        return scheduled

    def follow(self, scheduled: Any, tokens: list[int]) -> tuple[Flags, Flags]:
        """Which of the tokens were constrained, and which forced."""
        constrained, forced = np.ones(len(tokens), bool), np.zeros(len(tokens), bool)
        if isinstance(grammar := scheduled.structured_output_request.grammar, Exception):
            log.warning(_CANNOT_FOLLOW, describe(grammar))
            return constrained, forced
        is_fixed: list[bool] = []
        """For each byte of the text, whether no other could have stood there."""
        reaches: dict[int, slice] = {}
        """For a token that may be forced, the bytes that the longest allowed token would have covered."""
        unbarred = self._unbarred(scheduled.sampling_params)
        for index, token in enumerate(tokens):
            constrained[index], allowed = self._allowed(scheduled, unbarred)
            text, start = self._texts.get(token, ""), len(is_fixed)
            scheduled.append_output_token_ids(token)
            forced[index], steps = allowed == [token], [token]
            is_fixed += [bool(forced[index])] * len(text)
            if not forced[index] and self._begin_alike(scheduled, allowed):
                is_fixed[start] = True
                longest = max((self._texts[one] for one in allowed), key=len)
                if token in allowed and all(longest.startswith(self._texts[one]) for one in allowed):
                    reaches[index] = slice(start, start + len(longest))
                # Given a byte at a time, the grammar shows where inside the token there was a choice.
                spelled = [self._token_of.get(byte, -1) for byte in text]
                steps = spelled if -1 not in spelled and grammar.validate_tokens(spelled) == spelled else steps
            for at, step in enumerate(steps):
                if at:
                    is_fixed[start + at] = self._begin_alike(scheduled, self._allowed(scheduled, unbarred)[1])
                if not self._manager.accept_tokens(scheduled, [step]):
                    log.warning(_CANNOT_FOLLOW, f"it refuses token {index}")
                    return constrained, forced
        for index, reach in reaches.items():
            forced[index] = reach.stop <= len(is_fixed) and all(is_fixed[reach])
        return constrained, forced

    def _unbarred(self, params: Any) -> NDArray[np.int32]:
        """A mask like the grammar's. An alternative that the sampling settings bar is none, as white space often is."""
        is_open = np.full(-(-self._size // 32) * 32, not params.allowed_token_ids)
        is_open[params.allowed_token_ids or []] = True
        is_open[[id for id, bias in (params.logit_bias or {}).items() if bias <= _BARRING_BIAS]] = False
        is_open[self._size :] = False
        return np.packbits(is_open, bitorder="little").view("<i4")

    def _allowed(self, scheduled: Any, unbarred: NDArray[np.int32]) -> tuple[bool, list[int]]:
        """Whether the next token is narrowed, and the tokens that are left if they are few."""
        words = self._manager.grammar_bitmask({scheduled.request_id: scheduled}, [scheduled.request_id], {})[0]
        whole, rest = divmod(self._size, 32)
        if (words[:whole] == -1).all() and not (rest and ~int(words[whole]) % (1 << rest)):
            return False, []
        # A bias gives way if the grammar allows nothing else.
        words = left if (left := words[: len(unbarred)] & unbarred).any() else words
        if np.count_nonzero(words) > _FEW_WORDS:
            return True, []
        places = np.flatnonzero(words)
        rows, bits = np.nonzero(words[places, None] >> np.arange(32) & 1)
        return True, (places[rows] * 32 + bits).tolist()

    def _begin_alike(self, scheduled: Any, allowed: list[int]) -> bool:
        firsts = {self._texts.get(token, "")[:1] for token in allowed}
        return (
            len(firsts) == 1 and "" not in firsts and scheduled.sampling_params.all_stop_token_ids.isdisjoint(allowed)
        )


def _as_bytes(piece: str) -> str:
    """A piece of a SentencePiece vocabulary. Those of a byte-level one have a character for each byte already."""
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return chr(int(byte[1], 16))
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode().decode("latin-1")


def _ends_with(row: list[int], at: int, mark: Sequence[int]) -> bool:
    return row[at] == mark[-1] and row[max(0, at + 1 - len(mark)) : at + 1] == list(mark)


def _if_any(marks: Flags) -> Flags | None:
    return marks if marks.any() else None
