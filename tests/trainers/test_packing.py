import itertools
import pickle

import numpy as np
import pytest
import torch

from rollq import RollqError, Sampling, Scores, Session, collate, logprob_gap, pack
from rollq.training import packing
from rollq.training.balancing import plan
from tests.support.agents import user
from tests.support.batches import logprobs_of, made_up
from tests.support.models import make_model


def random_groups(chance, count, longest):
    def reply(prompt):
        size = chance.integers(1, longest - len(prompt) + 1)
        top = chance.integers(0, 256, (size, 2), np.int32)
        return {
            "token_ids": chance.integers(0, 256, size),
            "logprobs": -chance.random(size, np.float32),
            "experts": chance.integers(0, 8, (len(prompt) + size - 1, 3, 2), np.uint8),
            "forced": chance.random(size) < 0.2,
            "reward": chance.random(),
            "scores": {"teacher": Scores(-chance.random(size, np.float32), top, -top.astype(np.float32))},
        }

    prompts = [chance.integers(0, 256, chance.integers(1, 4)) for _ in range(count)]
    return [made_up(prompt, *(reply(prompt) for _ in range(chance.integers(1, 5)))) for prompt in prompts]


def described(batch):
    """All that a batch says of each sequence, by its index."""
    by_token = ("input_ids", "position_ids", "loss_mask", "logprobs", "versions", "turn", "experts", "experts_mask")
    arrays = [getattr(batch, name) for name in by_token]
    arrays += [array for one in batch.scores.values() for array in (one.logprobs, one.top_ids, one.top_logprobs)]
    by_sequence = [batch.group, batch.episode, batch.reward, batch.advantage, batch.token_count, batch.logprob_sum]
    return [
        (
            index,
            [array[(batch.sequence == at) & (batch.attention_mask == 1)].tolist() for array in arrays],
            [array[at] for array in by_sequence if array is not None],
        )
        for at, index in enumerate(batch.index)
        if index >= 0
    ]


def assert_holds_the_batch(shares, groups, max_tokens):
    whole, micros = collate(groups, pad_id=0), [micro for share in shares for micro in share]
    assert len({len(share) for share in shares}) == 1
    assert sorted(one for micro in micros for one in described(micro)) == described(whole)
    for micro in micros:
        assert micro.input_ids.shape[0] == 1 and 0 < micro.input_ids.size <= max_tokens
        assert (micro.total_loss_tokens, micro.total_sequences) == (whole.loss_mask.sum(), len(whole.index))
    assert sum(micro.loss_mask.sum() for micro in micros) == whole.loss_mask.sum()


@pytest.mark.parametrize("seed", range(30))
def test_the_ranks_hold_each_sequence_once_as_collate_gives_it(seed):
    chance = np.random.default_rng(seed)
    groups, ranks, max_tokens = random_groups(chance, chance.integers(1, 12), 20), seed % 7 + 1, 20 + seed
    # Each rank plans for itself, from its own copy.
    shares = [pack(pickle.loads(pickle.dumps(groups)), ranks=ranks, max_tokens=max_tokens)[r] for r in range(ranks)]
    assert_holds_the_batch(pickle.loads(pickle.dumps(shares)), groups, max_tokens)


def first_fit_decreasing(lengths, limit):
    loads = []
    for length in sorted(lengths, reverse=True):
        at = next((at for at, load in enumerate(loads) if load + length <= limit), len(loads))
        loads[at : at + 1] = [sum(loads[at : at + 1]) + length]
    return len(loads)


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_has_more_steps_than_first_fit_decreasing(seed):
    chance = np.random.default_rng(seed)
    for _ in range(30):
        limit, ranks = int(chance.integers(1, 200)), int(chance.integers(1, 9))
        lengths = chance.integers(chance.integers(1, limit + 1), limit + 1, chance.integers(1, 60)).tolist()
        lengths = [max(1, length // int(chance.integers(1, 2 + seed))) for length in lengths]
        shares = plan(lengths, ranks, limit)
        bins = [one for share in shares for one in share]
        assert sorted(itertools.chain(*bins)) == list(range(len(lengths)))
        assert max(sum(lengths[index] for index in one) for one in bins) <= limit
        (steps,) = {len(share) for share in shares}
        assert steps <= -(-first_fit_decreasing(lengths, limit) // ranks)


def test_a_plan_finds_a_fit_that_first_fit_decreasing_misses():
    lengths = [5, 4, 3, 3, 3, 2]
    assert (first_fit_decreasing(lengths, 10), len(plan(lengths, 2, 10)[0])) == (3, 1)


@pytest.mark.parametrize(("ranks", "count"), [(2, 64), (8, 256), (64, 2048)])
def test_ranks_and_their_steps_are_balanced_on_long_tailed_lengths(ranks, count):
    for seed in range(3):
        lengths = np.random.default_rng(seed).lognormal(7, 1, count).clip(1, 16384).astype(int)
        loads = np.array([[lengths[one].sum() for one in share] for share in plan(lengths.tolist(), ranks, 16384)])
        assert loads.shape[1] == -(-lengths.sum() // (ranks * 16384))
        assert loads.sum(1).max() <= 1.02 * loads.sum(1).min()
        assert loads.max(0).sum() <= 1.02 * loads.sum(1).mean()


@pytest.mark.parametrize("ranks", [2, 16])
def test_the_gradients_of_all_ranks_add_up_to_that_of_the_whole_batch(ranks):
    model, groups = make_model("dense", 0), random_groups(np.random.default_rng(0), 4, 30)

    def gradient(batches):
        model.zero_grad()
        for batch in batches:
            gap = logprob_gap(batch, logprobs := logprobs_of(model, batch))
            assert np.isfinite(list(gap.metrics.values())).all()
            weights = (batch.advantage[batch.sequence] + batch.scores["teacher"].logprobs)[:, 1:]
            ((weights * logprobs)[gap.mask].sum() / batch.total_loss_tokens).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    micros = [micro for share in pack(groups, ranks=ranks, max_tokens=40, device="cpu") for micro in share]
    assert any(-1 in micro.index for micro in micros) == (ranks == 16)
    torch.testing.assert_close(gradient(micros), gradient([collate(groups, pad_id=0, device="cpu")]))


async def test_sessions_and_the_branches_of_episodes_are_packed_with_their_experts(client, fleet):
    await fleet.start(sim_experts="2x2x8")
    short, episodes, sessions = Sampling(max_tokens=4), [], [Session([1, 2]), Session([3])]
    for reward, questions in enumerate(["a", "bcd"]):
        episodes.append(episode := await client.episode(sampling=short))
        for question in questions:
            await episode.chat([{"role": "system", "content": "x" * 30}, user(question)])
        await episode.finish(reward)
    for session in sessions * 2:
        await session.generate(client, short, timeout=30)
        session.extend([7])
    for groups in ([episodes], sessions):
        assert_holds_the_batch(list(pack(groups, ranks=3, max_tokens=80)), groups, 80)
    # The second episode has three rows, and counts once toward the mean.
    assert collate([episodes], pad_id=0).advantage.tolist() == [-0.5, 0.5, 0.5, 0.5]


def test_a_rank_builds_only_its_own_micro_batches(monkeypatch):
    built, build = [], packing.tensors_of
    monkeypatch.setattr(packing, "tensors_of", lambda rows, *a, **k: built.extend(rows) or build(rows, *a, **k))
    (micro,) = pack([made_up([1], *[[2, 3]] * 8)], ranks=4, max_tokens=100)[3]
    assert [row.index for row in built] == micro.index.tolist() and len(built) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 3}, r"sequence 2 \(job 'long', group 1\) has 4 tokens, and max_tokens is 3"),
        ({"max_tokens": 0}, "max_tokens must be a whole number"),
        ({"max_tokens": 9, "ranks": 2.0}, "ranks must be a whole number"),
        ({"max_tokens": 9, "scores": {"teacher": []}}, "0 entries for 3 sequences"),
    ],
)
def test_what_cannot_be_packed_is_named_before_any_rank_is_built(options, message):
    with pytest.raises((ValueError, RollqError), match=message):
        pack([made_up([1], [2]), made_up([1], [2], [2, 3, 4], id="long")], **options)
