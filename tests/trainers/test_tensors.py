import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rollq import Client, Failure, Result, Rollout, RollqError, Sampling, Scores, Span, collate, logprob_gap

_ = PAD = 99


def rollout(prompt, tokens, spans, dtype=np.uint8):
    """Position i is routed to experts 10 + i and 20 + i, and token t has the logprob -t."""
    rows = np.arange(len(prompt) + len(tokens) - 1)
    return Rollout(
        token_ids=np.array(tokens, np.int32),
        logprobs=-np.array(tokens, np.float32),
        experts=np.stack([10 + rows, 20 + rows], -1)[:, None].astype(dtype),
        versions=[Span(version, "id", start, end) for version, start, end in spans],
    )


def result(prompt, *samples, **options):
    rollouts = [rollout(prompt, *sample, **options) for sample in samples]
    return Result(id="job", status="done", prompt_ids=np.array(prompt, np.int32), rollouts=rollouts)


def scores_of(rollout):
    top = np.stack([rollout.token_ids, 0 * rollout.token_ids], 1)
    return Scores(-rollout.logprobs, top, top.astype(np.float32))


def having(result, **values):
    """The result, with one of each field's values for each rollout."""
    changes = [dict(zip(values, own, strict=True)) for own in zip(*values.values(), strict=True)]
    return replace(result, rollouts=[replace(one, **own) for one, own in zip(result.rollouts, changes, strict=True)])


RESULTS = [result([1], ([5, 6, 7], [(0, 0, 1), (2, 1, 3)]), ([8], [(2, 0, 1)])), result([2, 3], ([9], [(3, 0, 1)]))]
SCORES = [scores_of(rollout) for one in RESULTS for rollout in one.rollouts]
VERSION_OF = {5: 0, 6: 2, 7: 2, 8: 2, 9: 3}
POSITION_OF = {1: 0, 5: 1, 6: 2, 7: 3, 8: 1, 2: 0, 3: 1, 9: 2}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 5, 6, 7], [1, 8, _, _], [2, 3, 9, _]]),
        ({"padding": "left"}, [[1, 5, 6, 7], [_, _, 1, 8], [_, 2, 3, 9]]),
        ({"padding": "split"}, [[_, 1, 5, 6, 7], [_, 1, 8, _, _], [2, 3, 9, _, _]]),
        ({"padding": "split", "widths": (3, 3)}, [[_, _, 1, 5, 6, 7], [_, _, 1, 8, _, _], [_, 2, 3, 9, _, _]]),
        ({"padding": "packed"}, [[1, 5, 6, 7, 1, 8, 2, 3, 9]]),
    ],
)
def test_every_array_lines_up_with_its_token(options, expected):
    batch = collate(RESULTS, pad_id=PAD, scores={"teacher": SCORES}, **options)
    assert batch.input_ids.tolist() == expected
    for place, token in np.ndenumerate(batch.input_ids):
        position, routed = POSITION_OF.get(token, 0), token not in (7, 8, 9, PAD)
        assert batch.attention_mask[place] == (token != PAD)
        assert batch.position_ids[place] == position
        assert batch.loss_mask[place] == (token in VERSION_OF)
        assert batch.logprobs[place] == (-token if token in VERSION_OF else 0)
        assert batch.versions[place] == VERSION_OF.get(token, -1)
        assert batch.experts_mask[place] == routed
        assert batch.scores["teacher"].logprobs[place] == (token if token in VERSION_OF else 0)
        assert batch.scores["teacher"].top_ids[place].tolist() == ([token, 0] if token in VERSION_OF else [0, 0])
        assert batch.experts[place].tolist() == [[10 + position, 20 + position] if routed else [0, 1]]
    assert batch.sequence[batch.attention_mask == 1].tolist() == [0, 0, 0, 0, 1, 1, 2, 2, 2]
    assert batch.group.tolist() == [0, 0, 1]
    assert batch.token_count.tolist() == [3, 1, 1]
    assert batch.logprob_sum.tolist() == [-18, -8, -9]
    assert batch.offsets.tolist() == [0, 4, 6, 9]
    assert batch.response_width == 3


def test_a_device_gives_torch_tensors_of_types_that_torch_computes_with():
    batch = collate([result([1], ([5], [(0, 0, 1)]), dtype=np.uint16)], pad_id=PAD, device="cpu")
    assert (batch.input_ids.dtype, batch.loss_mask.dtype, batch.experts.dtype) == (torch.int64, torch.bool, torch.int16)
    assert batch.experts.tolist() == [[[[10, 20]], [[0, 1]]]]


def test_a_token_without_an_alternative_is_in_no_sum_of_the_loss():
    flags = {"constrained": [np.array([True, True, False]), None], "forced": [np.array([False, True, False]), None]}
    batch = collate([having(RESULTS[0], **flags)], pad_id=PAD, padding="packed")
    assert batch.input_ids[batch.loss_mask].tolist() == [5, 7, 8]
    assert batch.input_ids[batch.constrained].tolist() == [5, 6]
    assert (batch.token_count.tolist(), batch.logprob_sum.tolist(), batch.total_loss_tokens) == ([2, 1], [-12, -8], 3)
    assert logprob_gap(batch, batch.logprobs - 9 * (batch.input_ids == 6)).metrics["rollq/gap/max"] == 0


def test_rewards_and_scores_come_from_the_rollouts():
    first = having(RESULTS[0], reward=[1, 0], scores=[{"teacher": one} for one in SCORES[:2]])
    batch = collate([first, having(RESULTS[1], reward=[3], scores=[{"teacher": SCORES[2]}])], pad_id=PAD, device="cpu")
    assert (batch.reward.tolist(), batch.advantage.tolist()) == ([1, 0, 3], [0.5, -0.5, 0])
    assert torch.equal(batch.scores["teacher"].logprobs, -batch.logprobs)
    plain = collate(RESULTS, pad_id=PAD)
    assert (plain.reward, plain.advantage, plain.scores) == (None, None, {})


def test_a_rollout_of_an_adapter_has_the_adapters_version():
    batch = collate([RESULTS[0], replace(RESULTS[1], adapter="mine", adapter_version=0)], pad_id=PAD)
    assert batch.versions[batch.loss_mask].tolist() == [0, 2, 2, 2, 0]


def test_experts_are_there_for_all_or_for_none():
    dense = replace(RESULTS[1], rollouts=[replace(RESULTS[1].rollouts[0], experts=None)])
    batch = collate([dense], pad_id=PAD, device="cpu")
    assert batch.experts is None and batch.experts_mask is None
    with pytest.raises(RollqError, match="2 of 3 sequences have experts"):
        collate([RESULTS[0], dense], pad_id=PAD)


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        ([replace(RESULTS[0], status="expired", error=Failure("stale", "old"))], {}, r"ended expired \(stale: old"),
        ([replace(RESULTS[0], experts_start=1)], {}, "collate its Session"),
        (RESULTS[0].rollouts, {}, "not Rollout"),
        ([having(RESULTS[0], reward=[1, None])], {}, r"sequence 1 \(job 'job', group 0\) has no reward"),
        ([having(RESULTS[1], reward=[np.nan])], {}, "must be a finite number"),
        ([having(RESULTS[1], reward=[3e38])], {}, r"reward 3e\+38 is too large for float32"),
        ([having(RESULTS[0], reward=[2.9e38, -2.9e38])], {}, "too large for float32"),
        ([having(RESULTS[0], scores=[{}, {"ref": SCORES[1]}])], {}, "sequence 0 .* has no score 'ref'"),
        (RESULTS, {"scores": SCORES}, "scores takes names"),
        (RESULTS, {"scores": {"ref": SCORES[:2]}}, "2 entries for 3 sequences"),
        (RESULTS, {"scores": {"ref": SCORES[::-1]}}, "covers 1 tokens of sequence 0 .* which has 3"),
        (RESULTS, {"scores": {"ref": [*SCORES[:2], Scores(SCORES[2].logprobs)]}}, r"top_k values \[0, 2\]"),
        ([replace(RESULTS[0], images=[b"file"])], {}, "has images; pass processor="),
        ([replace(RESULTS[0], other_media=["audio"])], {}, "the model read audio"),
        ([], {}, "nothing to collate"),
        (RESULTS, {"padding": "middle"}, "padding must be"),
        (RESULTS, {"pad_id": None}, "pad_id must be"),
        (RESULTS, {"widths": (9, 9)}, "need padding='split'"),
        (RESULTS, {"padding": "split", "widths": (2, 2)}, r"needs \(2, 3\)"),
    ],
)
def test_what_cannot_be_collated_is_named(results, options, message):
    with pytest.raises((RollqError, ValueError, TypeError), match=message):
        collate(results, **{"pad_id": PAD} | options)


async def test_ranks_fetch_their_shares_by_id(client, fleet, server, queue):
    await fleet.start(sim_experts="2x2x8")
    results = await client.generate([[1, 2, index] for index in range(4)], Sampling(max_tokens=5), n=2)
    ids = [result.id for result in results]
    for rank in range(2):
        async with Client(server.url, queue) as own:
            share = collate(await own.attach(ids[rank::2]).results(30), pad_id=0)
        assert share.input_ids[:, 2].tolist() == [rank, rank, rank + 2, rank + 2]
        assert np.array_equal(share.experts[1, :-1], results[rank].rollouts[1].experts)
