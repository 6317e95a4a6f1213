"""A rollq request as vLLM's `SamplingParams`."""

import copy
import random
from typing import Any

from msgspec.structs import asdict
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from rollq_worker.engines.base import Request, derive_seed

# Past these, vLLM's V2 model runner raises inside the engine, which kills every running request.
_MAX_LISTED_IDS = 1024
_MAX_STOP_IDS = 120


def sampling_params(request: Request) -> Any:
    sampling, done = request.sampling, len(request.earlier)
    bias = {**(sampling.logit_bias or {}), **dict.fromkeys(sampling.blocked_token_ids or (), float("-inf"))}
    structured = sampling.structured_outputs
    given = len(request.prompt) + done
    return SamplingParams(
        max_tokens=request.max_tokens - done,
        min_tokens=max(0, sampling.min_tokens - done),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        # The same seed would replay the random numbers of the sample's first tokens.
        seed=None if request.seed is None else derive_seed(request.seed, done, "segment"),
        stop=sampling.stop,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        logit_bias=bias or None,
        allowed_token_ids=sampling.allowed_token_ids,
        bad_words=sampling.bad_words,
        structured_outputs=structured and StructuredOutputsParams(**asdict(structured)),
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


def seed_apart(params: Any, vllm_config: Any) -> None:
    """Before 0.32, data-parallel ranks share the engine's seed, and so repeat each other's unseeded samples."""
    if params.seed is None and vllm_config.parallel_config.data_parallel_size > 1:
        params.seed = random.SystemRandom().getrandbits(62)


def check_list_lengths(params: Any, tokenizer: Any) -> None:
    bad_tokens = []
    if params.bad_words and tokenizer is not None:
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
