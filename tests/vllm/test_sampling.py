"""Every sampling setting, on real vLLM, against the same step applied to transformers' logits."""

import json
import re

import numpy as np
import pytest
import torch

from rollq import Job, Sampling, StructuredOutputs
from tests.support.models import (
    EOS,
    TOLERANCE,
    VOCABULARY,
    assert_matches,
    forward,
    long_prompt,
    make_tokenizer,
    output_logits,
    penalised,
)

PROMPT = long_prompt(1, 20)
TOKENIZER = make_tokenizer()
A, B, C = TOKENIZER.encode("abc")


def masked(logits, keep):
    return logits.masked_fill(~keep, -torch.inf)


def top_k(logits, _):
    return masked(logits, logits >= logits.topk(5).values[:, -1:])


def top_p(logits, _):
    probabilities, order = logits.softmax(-1).sort(descending=True)
    before = probabilities.cumsum(-1) - probabilities
    return masked(logits, torch.zeros_like(logits, dtype=torch.bool).scatter(1, order, before < 0.8))


def min_p(logits, _):
    probabilities = logits.softmax(-1)
    return masked(logits, probabilities >= 0.3 * probabilities.max(-1, keepdim=True).values)


def only(ids):
    return lambda logits, _: masked(logits, torch.isin(torch.arange(VOCABULARY), torch.tensor(list(ids))))


SETTINGS = {
    "top_k": ({"top_k": 5}, top_k),
    "top_p": ({"top_p": 0.8}, top_p),
    "min_p": ({"min_p": 0.3}, min_p),
    "logit_bias": ({"logit_bias": {7: 4.0}}, lambda logits, _: logits + 4.0 * (torch.arange(VOCABULARY) == 7)),
    "allowed": ({"allowed_token_ids": [3, 4, 5]}, only([3, 4, 5])),
    "blocked": ({"blocked_token_ids": list(range(200))}, only(range(200, VOCABULARY))),
    "bad_words": ({"bad_words": ["a"]}, only(set(range(VOCABULARY)) - {A})),
    "penalties": (
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25},
        lambda logits, rollout: penalised(logits, PROMPT, rollout, 1.3, 0.5, 0.25),
    ),
}


async def sample(rig, prompt=PROMPT, n=1, **settings):
    (result,) = await rig.client.generate([prompt], Sampling(**{"max_tokens": 30} | settings), n=n, timeout=120)
    assert result.status == "done", result.error
    return result


@pytest.mark.parametrize("name", SETTINGS)
async def test_logprobs_are_those_of_the_distribution_sampled_from(dense, name):
    settings, process = SETTINGS[name]
    result = await sample(dense, n=2, seed=5, ignore_eos=True, **settings)
    assert_matches(result, dense.models, process)
    with pytest.raises(AssertionError, match="logprobs are off"):
        assert_matches(result, dense.models)


async def test_greedy_sampling_takes_the_likeliest_token(dense):
    result = await sample(dense, n=2, temperature=0)
    model = dense.models[result.rollouts[0].versions[0].version]
    for rollout in result.rollouts:
        assert output_logits(model, result, rollout).argmax(-1).tolist() == rollout.token_ids.tolist()


async def test_a_seed_repeats_and_neighbouring_seeds_share_no_sample(dense):
    async def group(seed):
        return [r.token_ids.tobytes() for r in (await sample(dense, n=3, seed=seed, ignore_eos=True)).rollouts]

    first = await group(11)
    assert first == await group(11)
    assert len({*first, *await group(12), *await group(None), *await group(None)}) == 12


async def test_min_tokens_holds_back_the_end_and_stop_ids(dense):
    at_once = (await sample(dense, logit_bias={EOS: 100})).rollouts[0]
    later = (await sample(dense, logit_bias={EOS: 100}, min_tokens=5)).rollouts[0]
    by_id = (await sample(dense, logit_bias={9: 100}, stop_token_ids=[9], min_tokens=2)).rollouts[0]
    assert (at_once.token_ids.tolist(), at_once.finish_reason) == ([EOS], "stop")
    assert (len(later.token_ids), later.token_ids[-1]) == (6, EOS)
    assert (len(by_id.token_ids), by_id.finish_reason, by_id.stop_reason) == (3, "stop", 9)


@pytest.mark.parametrize("include", [False, True])
async def test_a_stop_string_ends_the_tokens_and_may_stay_in_the_text(dense, include):
    settings = {"stop": "ab", "allowed_token_ids": [A, B], "include_stop_str_in_output": include, "max_tokens": 2000}
    for rollout in (await sample(dense, "x", n=3, temperature=2, **settings)).rollouts:
        sampled = TOKENIZER.decode(rollout.token_ids)
        assert (sampled.index("ab"), rollout.stop_reason) == (len(sampled) - 2, "ab")
        assert rollout.text == (sampled if include else sampled[:-2])
    assert (await sample(dense, temperature=2, **settings)).rollouts[0].text is None


async def test_special_tokens_show_in_the_text_only_on_request(dense):
    settings = {"allowed_token_ids": [EOS], "ignore_eos": True, "max_tokens": 2, "detokenize": True}
    assert (await sample(dense, **settings)).rollouts[0].text == ""
    assert (await sample(dense, **settings, skip_special_tokens=False)).rollouts[0].text == "<|end|><|end|>"


async def test_text_and_chat_prompts_are_tokenised_as_transformers_does(dense):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo"}]
    templated = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    for prompt, text in (("héllo", "héllo"), (chat, templated)):
        result = await sample(dense, prompt)
        assert result.prompt_ids.tolist() == TOKENIZER.encode(text)
        assert_matches(result, dense.models)


async def test_sampled_ids_survive_where_text_would_change_them(dense):
    half_a_character = TOKENIZER.encode("é")[0]
    result = await sample(dense, "x", allowed_token_ids=[half_a_character], max_tokens=3)
    (rollout,) = result.rollouts
    assert rollout.token_ids.tolist() == [half_a_character] * 3 != TOKENIZER.encode(rollout.text)
    assert len(rollout.logprobs) == 3


async def test_top_and_prompt_logprobs_match(dense):
    result = await sample(dense, long_prompt(2), logprobs=3, prompt_logprobs=2, max_tokens=5, ignore_eos=True)
    (rollout,) = result.rollouts
    assert_matches(result, dense.models)
    model = dense.models[rollout.versions[0].version]
    everything = forward(model, [*result.prompt_ids, *rollout.token_ids])[0].log_softmax(-1)
    of_prompt = everything[np.arange(299), result.prompt_ids[1:].astype(np.int64)]
    assert np.abs(of_prompt.numpy() - rollout.prompt_logprobs).max() < TOLERANCE
    for top, best in (
        (rollout.top_logprobs, everything[299:-1].topk(3)),
        (rollout.prompt_top_logprobs, everything[:299].topk(2)),
    ):
        assert np.abs(best.values.numpy() - top.logprobs).max() < TOLERANCE
        assert (best.indices.numpy() == top.token_ids).mean() > 0.99


async def test_structured_outputs_constrain_the_text_and_a_bad_one_fails_alone(dense):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    constraints = [
        {"regex": "[ab]{3}c"},
        {"choice": ["yes", "no"]},
        {"grammar": 'root ::= "a" "b"'},
        {"json": schema},
        {"regex": "("},
    ]
    no_spaces = TOKENIZER.encode("\n\t\r")
    jobs = [
        Job(
            prompt="x",
            sampling=Sampling(max_tokens=500, structured_outputs=StructuredOutputs(**c), blocked_token_ids=no_spaces),
        )
        for c in constraints
    ]
    *good, bad = await (await dense.client.submit(jobs)).results(120)
    regex, choice, grammar, document = (result.rollouts[0].text for result in good)
    assert re.fullmatch("[ab]{3}c", regex) and choice in ("yes", "no") and grammar == "ab"
    assert json.loads(document) in ({"ok": True}, {"ok": False})
    assert (bad.status, bad.attempts, bad.error.code) == ("failed", 1, "invalid_job")
