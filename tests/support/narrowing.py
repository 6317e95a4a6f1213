"""Checks of forced and constrained tokens that run on more than one release of vLLM."""

import numpy as np

from rollq import Job, Sampling, StructuredOutputs, collate
from tests.support.models import EOS, TOLERANCE, chosen, make_tokenizer, output_logits

TOKENIZER = make_tokenizer()
THINK, END = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])


def marks(rollout):
    """A character for each token: `f` if it was forced, `c` if it was only constrained, and otherwise a dot."""
    constrained, forced = (
        np.zeros(rollout.token_count, int) if one is None else one.astype(int)
        for one in (rollout.constrained, rollout.forced)
    )
    return "".join(".cf"[kind] for kind in constrained + forced)


def assert_the_loss_is_true(model, result):
    """Tokens that nothing narrowed have the model's own logprobs, and all but the forced ones are in the loss."""
    batch, start = collate([result], pad_id=0), len(result.prompt_ids)
    for row, rollout in enumerate(result.rollouts):
        kinds, reply = np.array([*marks(rollout)]), slice(start, start + rollout.token_count)
        assert np.array_equal(batch.loss_mask[row, reply], kinds != "f")
        assert np.array_equal(batch.constrained[row, reply], kinds != ".")
        gaps = np.abs(chosen(output_logits(model, result, rollout), rollout) - rollout.logprobs)
        assert gaps[kinds == "."].max(initial=0) < TOLERANCE


async def check_grammars(client, *, with_spellings=True):
    """The tokenizer spells `<word257>` as one token or as nine. The bias picks which."""
    prompt, one = [END], TOKENIZER.convert_tokens_to_ids("<word257>")
    cases = [
        ({"regex": "ab[xy]cd"}, {}, "ffcfff"),
        ({"regex": "ab[xy]cd"}, {"temperature": 0}, "ffcfff"),
        ({"regex": "ab[xy]cd"}, {"top_k": 1}, "ffcfff"),
        ({"regex": "a[ b]c"}, {"blocked_token_ids": TOKENIZER.encode(" ")}, "ffff"),
        ({"choice": ["a", "ab"]}, {"logit_bias": {EOS: 50}}, "fc"),
    ]
    spellings = [
        ({"regex": "a<word257>[xy]"}, {"logit_bias": {one: 50}}, "ffcf"),
        ({"regex": "a<word257>[xy]"}, {"logit_bias": {one: -50}}, "f" * 10 + "cf"),
        # The long token is only one spelling, but it also decides between the two texts.
        ({"choice": ["<word257>", "<wordy"]}, {"logit_bias": {one: 50}}, "cf"),
    ]
    cases += spellings if with_spellings else []
    jobs = [
        Job(prompt=prompt, sampling=Sampling(max_tokens=20, structured_outputs=StructuredOutputs(**form), **settings))
        for form, settings, _ in cases
    ]
    results = await (await client.submit(jobs)).results(240)
    found = [marks(result.rollouts[0]) for result in results]
    assert found == [expected for _, _, expected in cases], found
    assert all(result.constrained for result in results)
    return results


async def check_a_budget(client, model):
    sampling = Sampling(max_tokens=8, thinking_token_budget=5, seed=2, ignore_eos=True)
    thinking, begun, answering = await client.generate([[1, THINK], [THINK, 1, 2], [THINK, END]], sampling, timeout=240)
    found = [marks(one.rollouts[0]) for one in (thinking, begun, answering)]
    assert found == [".....f..", "...f....", "." * 8], (found, thinking.rollouts, begun.rollouts)
    assert thinking.rollouts[0].token_ids[5] == END and not answering.constrained
    for result in (thinking, begun, answering):
        assert_the_loss_is_true(model, result)
