"""What vLLM gets beside a prompt: rollq's sampling settings as `SamplingParams`, and a data-parallel rank."""

import copy
import logging
import random
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import asdict
from vllm.sampling_params import (
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    validate_thinking_token_budget,
)

from rollq_schemas.codec.prompts import PREFIX_IMBALANCE, prefix_keys
from rollq_schemas.jobs import Sampling
from rollq_schemas.results import Tokens
from rollq_worker.engines.base import Request, derive_seed
from rollq_worker.engines.vllm.patches import ManyLogprobs

log = logging.getLogger("rollq")

# Past these, vLLM's V2 model runner raises inside the engine, which kills every running request.
_MAX_LISTED_IDS = 1024
_MAX_STOP_IDS = 120
# vLLM keeps over 100 bytes for each top logprob of a sample. Its default limit allows this many on 32,768 tokens, and
# beyond that the operator's --max-logprobs decides.
_FREE_LOGPROBS = 20 * 32_768
# These fields have the same name and meaning in `Sampling` and in `SamplingParams`.
_AS_THEY_ARE = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("ignore_eos", "allowed_token_ids", "bad_words", "thinking_token_budget"),
)
# The result of an API request reports these of its settings.
_RECORDED = (
    *_AS_THEY_ARE,
    *("max_tokens", "min_tokens", "seed", "stop", "stop_token_ids", "logit_bias"),
    *("skip_special_tokens", "include_stop_str_in_output"),
)
_DEFAULTS = Sampling()
# The ranks of this many groups, sessions and prefixes are remembered, which is more than the caches can hold.
_REMEMBERED = 65_536


def _distribution(sampling: Sampling) -> dict[str, Any]:
    bias = {**(sampling.logit_bias or {}), **dict.fromkeys(sampling.blocked_token_ids or (), float("-inf"))}
    structured = sampling.structured_outputs
    return {name: getattr(sampling, name) for name in _AS_THEY_ARE} | {
        "logit_bias": bias or None,
        "structured_outputs": structured and StructuredOutputsParams(**asdict(structured)),
    }


def sampling_params(request: Request) -> Any:
    sampling, done = request.sampling, len(request.earlier)
    given = len(request.prompt) + done
    entries = sampling.logprobs * request.max_tokens + (sampling.prompt_logprobs or 0) * given
    return (ManyLogprobs if entries <= _FREE_LOGPROBS else SamplingParams)(
        max_tokens=request.max_tokens - done,
        min_tokens=max(0, sampling.min_tokens - done),
        **_distribution(sampling),
        # The same seed would replay the random numbers of the sample's first tokens.
        seed=None if request.seed is None else derive_seed(request.seed, done, "segment"),
        stop=sampling.stop,
        stop_token_ids=sampling.stop_token_ids,
        detokenize=request.text or bool(sampling.stop),
        skip_special_tokens=sampling.skip_special_tokens,
        include_stop_str_in_output=sampling.include_stop_str_in_output,
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        routed_experts_prompt_start=given if request.experts_start is None else request.experts_start,
        extra_args={"kv_transfer_params": request.kv_transfer_params} if request.kv_transfer_params else None,
        flat_logprobs=True,
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )


def _demands_a_form(body: Any) -> bool:
    """vLLM also makes a grammar of `strict` tools, which SDKs send unasked. The model is left to choose there."""
    choice = body.get("tool_choice")
    # Anthropic's choice is always an object, and so is OpenAI's list of allowed tools.
    mode = choice.get("mode", choice.get("type")) if isinstance(choice, dict) else choice
    holders = [body[name] for name in ("text", "output_config") if isinstance(body.get(name), dict)]
    forms = [body.get("response_format"), *(holder.get("format") for holder in holders)]
    has_form = any(isinstance(form, dict) and form.get("type") != "text" for form in forms)
    has_grammar = any(value for name, value in body.items() if name.startswith(("structured_outputs", "guided_")))
    return mode not in (None, "auto", "none") or has_form or has_grammar


def overridden(asked: Any, body: Any, sampling: Sampling, room: int) -> Any:
    """The trainer's settings. The request decides only what is reported, and a grammar that its agent relies on."""
    settings, max_tokens = _distribution(sampling), min(room, sampling.max_tokens or room)
    if sampling.structured_outputs is None and asked.structured_outputs is not None and _demands_a_form(body):
        settings["structured_outputs"] = asked.structured_outputs
    # The trainer's top logprobs are for `top_k="student"`. The serving code shows only as many as the agent asked for.
    is_trainers = not asked.logprob_token_ids and 0 <= (asked.logprobs or 0) < sampling.logprobs
    return (ManyLogprobs if is_trainers and sampling.logprobs * max_tokens <= _FREE_LOGPROBS else SamplingParams)(
        **settings,
        max_tokens=max_tokens,
        min_tokens=min(sampling.min_tokens, max_tokens),
        seed=sampling.seed,
        stop=[*asked.stop, *([sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or ())],
        stop_token_ids=[*asked.stop_token_ids, *(sampling.stop_token_ids or ())],
        skip_special_tokens=asked.skip_special_tokens and sampling.skip_special_tokens,
        spaces_between_special_tokens=asked.spaces_between_special_tokens,
        include_stop_str_in_output=asked.include_stop_str_in_output or sampling.include_stop_str_in_output,
        logprobs=sampling.logprobs if is_trainers else asked.logprobs,
        logprob_token_ids=asked.logprob_token_ids,
        prompt_logprobs=asked.prompt_logprobs,
        output_kind=asked.output_kind,
        skip_clone=True,
    )


def thinking_budget(asked: Any, body: Any, sampling: Sampling | None, vllm_config: Any) -> int | None:
    """The smaller of the request's and the trainer's. Not every route of every release reads it from the body."""
    budgets = [asked.thinking_token_budget, sampling.thinking_token_budget if sampling else None]
    match body:
        case {"thinking_token_budget": budget}:
            budgets.append(validate_thinking_token_budget(budget))
    match body:
        case {"thinking": {"type": "enabled", "budget_tokens": budget}}:
            # Anthropic's clients send one unasked, to any model. vLLM would refuse it without the marks of reasoning.
            if vllm_config.reasoning_config is not None and vllm_config.reasoning_config.enabled:
                budgets.append(validate_thinking_token_budget(budget))
            else:
                _warn_of_an_idle_budget()
    return min((budget for budget in budgets if budget is not None), default=None)


@cache
def _warn_of_an_idle_budget() -> None:
    log.warning("Anthropic's budget_tokens is not enforced, as vLLM has no --reasoning-parser that marks the thinking")


def as_sampling(params: Any, trainers: Sampling | None) -> Sampling:
    # The lists are copied, because vLLM goes on to add to them.
    found = {name: copy.copy(getattr(params, name)) for name in _RECORDED}
    found["logprobs"] = trainers.logprobs if trainers else 0
    return Sampling(**{name: value for name, value in found.items() if value not in ([], getattr(_DEFAULTS, name))})


def seed_apart(params: Any, vllm_config: Any) -> None:
    """Before 0.32, data-parallel ranks share the engine's seed, and so repeat each other's unseeded samples."""
    if params.seed is None and vllm_config.parallel_config.data_parallel_size > 1:
        params.seed = random.SystemRandom().getrandbits(62)


def check_list_lengths(params: Any, llm: Any) -> None:
    if not getattr(llm.vllm_config, "use_v2_model_runner", True):
        return
    bad_tokens = []
    if params.bad_words and (tokenizer := llm.renderer.tokenizer) is not None:
        tokenised = copy.copy(params)
        tokenised.update_from_tokenizer(tokenizer)
        bad_tokens = [token for word in tokenised.bad_words_token_ids for token in word]
    lists = {
        "logit_bias and blocked_token_ids together": (params.logit_bias, _MAX_LISTED_IDS),
        "bad_words": (bad_tokens, _MAX_LISTED_IDS),
        "allowed_token_ids": (params.allowed_token_ids, _MAX_LISTED_IDS),
        "stop_token_ids": (params.stop_token_ids, _MAX_STOP_IDS),
    }
    for what, (ids, limit) in lists.items():
        if len(ids or ()) > limit:
            raise ValueError(f"{what} may name at most {limit:,} tokens on this engine, not {len(ids):,}")


class Ranks:
    """Sends a request to the data-parallel rank that has its prefix, because each rank has a cache of its own."""

    def __init__(self, client: Any) -> None:
        """`client` is vLLM's client of its engine cores, which counts the unfinished requests of each."""
        self._client = client
        self._rank_of: OrderedDict[str, int] = OrderedDict()

    def choose(self, affinity: str | None, prompt: Tokens | Sequence[int]) -> int | None:
        """A group or a session stays where it began. Returning None leaves the choice to vLLM."""
        if (count := len(self._client.core_engines)) == 1:
            return None
        if not (keys := [*filter(None, [affinity]), *prefix_keys(np.asarray(prompt, np.int32).tobytes())]):
            return None
        if affinity is not None and affinity in self._rank_of:
            rank = self._rank_of[affinity]
        else:
            busy = [self._client.engine_inflight[engine] for engine in self._client.core_engines]
            first = hash(keys[0])
            least = min(((first + step) % count for step in range(count)), key=busy.__getitem__)
            holders = (self._rank_of[key] for key in keys if key in self._rank_of)
            rank = next((one for one in holders if busy[one] < busy[least] + PREFIX_IMBALANCE), least)
        for key in keys:
            self._rank_of[key] = rank
            self._rank_of.move_to_end(key)
        while len(self._rank_of) > _REMEMBERED:
            self._rank_of.popitem(last=False)
        return rank
