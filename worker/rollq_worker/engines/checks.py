"""What a job must satisfy before it enters the engine, and an output before it counts as data."""

import asyncio
import itertools

import numpy as np

from rollq_schemas.codec.results import equal_rows
from rollq_schemas.jobs import Job, Sampling, Scoring
from rollq_schemas.results import Experts, Rollout, Tokens
from rollq_schemas.text import describe
from rollq_worker.engines.base import Engine, EngineDead, EngineInfo, Rejected, RejectedHere, Routing, urgent_request

# Experts are checked in slices of this many rows, so that a long rollout needs no second copy of them all.
_ROWS_AT_ONCE = 2048
# Two tokens make the self-test cover a decoding step as well as the prefill.
_TEST_PROMPT, _TEST_TOKENS = np.arange(1, 9, dtype=np.int32), 2


def check_fit(job: Job, prompt: Tokens, info: EngineInfo) -> None:
    sampling, room = job.sampling, info.context - len(prompt)
    if len(prompt) == 0:
        raise Rejected("invalid_job", "the prompt has no tokens")
    if job.scoring is not None:
        _check_scoring(job, job.scoring, len(prompt), info)
    elif room < max(1, sampling.min_tokens):
        raise Rejected(
            "context_length",
            f"the prompt has {len(prompt):,} tokens and needs room for {max(1, sampling.min_tokens):,} more, but "
            f"the context holds {info.context:,}; shorten it or raise the workers' --max-model-len",
        )
    check_token_ids(sampling, info, prompt.item(prompt.argmax()))
    if job.experts and info.routing is None:
        raise Rejected("no_experts", f"the job needs experts, but {info.no_experts}")
    if job.experts_start > len(prompt):
        raise Rejected("invalid_job", f"experts_start is past the prompt's {len(prompt):,} tokens")


def _check_scoring(job: Job, scoring: Scoring, length: int, info: EngineInfo) -> None:
    if scoring.tokenizer and info.tokenizer and scoring.tokenizer != info.tokenizer:
        raise Rejected(
            "tokenizer",
            f"{info.model} has another tokenizer than the model that sampled these tokens, so their ids mean other "
            "text to it; use a teacher with the student's tokenizer. If the two differ only in added tokens, start "
            "the teacher's workers with `-- --tokenizer` and the student's",
        )
    if length > info.context:
        raise Rejected(
            "context_length",
            f"the sequence has {length:,} tokens, but the context of {info.model} holds {info.context:,}; raise its "
            "workers' --max-model-len",
        )
    _check_top_k(scoring.top_k, info)
    edges = [1, *itertools.chain.from_iterable(scoring.spans)]
    if edges != sorted(edges) or edges[-1] != length or any(start == end for start, end in scoring.spans):
        raise Rejected("invalid_job", "the spans to score must lie in order, after the first token and up to the last")
    size = 4 * scoring.top_k * len(scoring.positions())
    if scoring.top_ids is not None and not 0 < len(scoring.top_ids) == size:
        raise Rejected("invalid_job", "top_ids must have top_k ids for each token to score")
    if (job.n, job.best_of, job.stream, job.experts, job.turn) != (1, None, False, False, None):
        raise Rejected("invalid_job", "a scoring job has one rollout without experts, and is no stream or turn")


def _check_top_k(k: int, info: EngineInfo) -> None:
    if k > info.vocab_size:
        raise Rejected("invalid_job", f"it asks for the {k:,} likeliest of only {info.vocab_size:,} tokens")


def check_token_ids(sampling: Sampling, info: EngineInfo, highest_in_prompt: int = 0) -> None:
    _check_top_k(max(sampling.logprobs, sampling.prompt_logprobs or 0), info)
    named = {
        "the prompt": [highest_in_prompt],
        "stop_token_ids": sampling.stop_token_ids,
        "allowed_token_ids": sampling.allowed_token_ids,
        "blocked_token_ids": sampling.blocked_token_ids,
        "logit_bias": sampling.logit_bias,
    }
    for where, ids in named.items():
        if ids and max(ids) >= info.vocab_size:
            raise Rejected(
                "vocabulary",
                f"{where} has the token id {max(ids):,}, outside the model's vocabulary of "
                f"{info.vocab_size:,}; use the tokenizer of {info.model}",
            )


def check_logprobs(rollout: Rollout) -> None:
    tokens, logprobs = len(rollout.token_ids), rollout.logprobs
    if len(logprobs) != tokens:
        raise RejectedHere("bad_logprobs", f"the engine gave {len(logprobs)} logprobs for {tokens} tokens")
    scores = rollout.prompt_logprobs
    if np.count_nonzero(np.isfinite(logprobs)) < tokens or (scores is not None and np.isnan(scores).any()):
        raise RejectedHere(
            "bad_logprobs",
            "the engine gave a logprob that is NaN or infinite; check the weights, the precision, and that "
            "the settings leave a token to sample",
        )


def check_placeholders(rollout: Rollout, info: EngineInfo) -> None:
    if info.placeholders.tokens and np.isin(rollout.token_ids, info.placeholders.tokens).any():
        raise RejectedHere(
            "bad_tokens",
            "the engine sampled an image's placeholder, which no trainer could take; put the tokens "
            f"{list(info.placeholders.tokens)} in blocked_token_ids",
        )


def check_experts(experts: Experts | None, rows: int, routing: Routing, passed: Experts | None = None) -> None:
    """Rows that equal those of an array that has `passed`, as a group's prompt rows do, need no second check."""
    expected = (rows, routing.layers, routing.top_k)
    if experts is None or experts.shape != expected:
        found = "no experts" if experts is None else f"experts of shape {list(experts.shape)}"
        raise RejectedHere("bad_experts", f"the engine gave {found} instead of {list(expected)}")
    for start in range(0 if passed is None else equal_rows(passed, experts), rows, _ROWS_AT_ONCE):
        chosen = np.ascontiguousarray(np.moveaxis(experts[start : start + _ROWS_AT_ONCE, routing.moe_layers], 2, 0))
        repeated = any((chosen[:rank] == chosen[rank]).any() for rank in range(1, routing.top_k))
        if repeated or int(chosen.max(initial=0)) >= routing.experts:
            raise RejectedHere(
                "bad_experts",
                f"a routed row does not hold {routing.top_k} distinct experts below {routing.experts}; the MoE "
                "kernel may not report its routing, so choose another with vLLM's --moe-backend",
            )


async def self_test(engine: Engine) -> str | None:
    """What is wrong with the engine's answer to a request that any model can serve. It must be awake and thawed."""
    info = engine.info
    if not info.generates:
        return None
    prompt = _TEST_PROMPT[: max(1, info.context - _TEST_TOKENS)]
    # An engine that returns sampling masks needs a `top_k`.
    sampling = Sampling(ignore_eos=True, top_k=2 if info.sampling_masks else 0)
    try:
        generation = await engine.start(urgent_request(prompt, sampling, _TEST_TOKENS, 0 if info.routing else None))
        try:
            outcome = await generation.outcome()
        except asyncio.CancelledError:
            await engine.abort([generation])
            raise
        check_logprobs(outcome)
        if info.routing:
            check_experts(outcome.experts, len(prompt) + len(outcome.token_ids) - 1, info.routing)
    except EngineDead:
        raise
    except Exception as error:
        return describe(error)
    return None if len(outcome.token_ids) else "the engine made no token"
