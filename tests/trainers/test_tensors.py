import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rollq import Client, Failure, Result, Rollout, RollqError, Sampling, Span, collate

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


RESULTS = [result([1], ([5, 6, 7], [(0, 0, 1), (2, 1, 3)]), ([8], [(2, 0, 1)])), result([2, 3], ([9], [(3, 0, 1)]))]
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
    batch = collate(RESULTS, pad_id=PAD, **options)
    assert batch.input_ids.tolist() == expected
    for place, token in np.ndenumerate(batch.input_ids):
        position, routed = POSITION_OF.get(token, 0), token not in (7, 8, 9, PAD)
        assert batch.attention_mask[place] == (token != PAD)
        assert batch.position_ids[place] == position
        assert batch.loss_mask[place] == (token in VERSION_OF)
        assert batch.logprobs[place] == (-token if token in VERSION_OF else 0)
        assert batch.versions[place] == VERSION_OF.get(token, -1)
        assert batch.experts_mask[place] == routed
        assert batch.experts[place].tolist() == [[10 + position, 20 + position] if routed else [0, 1]]
    assert batch.group.tolist() == [0, 0, 1]
    assert batch.token_count.tolist() == [3, 1, 1]
    assert batch.logprob_sum.tolist() == [-18, -8, -9]
    assert batch.offsets.tolist() == [0, 4, 6, 9]
    assert batch.response_width == 3


def test_a_device_gives_torch_tensors_of_types_that_torch_computes_with():
    batch = collate([result([1], ([5], [(0, 0, 1)]), dtype=np.uint16)], pad_id=PAD, device="cpu")
    assert (batch.input_ids.dtype, batch.loss_mask.dtype, batch.experts.dtype) == (torch.int64, torch.bool, torch.int16)
    assert batch.experts.tolist() == [[[[10, 20]], [[0, 1]]]]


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
