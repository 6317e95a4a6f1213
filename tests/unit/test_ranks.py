"""Which data-parallel rank gets a request."""

from collections import Counter
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm


def make_ranks(count, running=None):
    # This module imports vLLM, which the tests that need none must not wait for.
    from rollq_worker.engines.vllm import requests

    return requests.Ranks(SimpleNamespace(core_engines=range(count), engine_inflight=running))


def place(ranks, running, affinity, prompt=()):
    running[rank := ranks.choose(affinity, prompt)] += 1
    return rank


def test_a_group_stays_on_the_rank_that_was_least_busy():
    ranks = make_ranks(3, running := Counter())
    chosen = [place(ranks, running, name) for name in "abcdef"]
    assert sorted(chosen) == [0, 0, 1, 1, 2, 2]
    assert [ranks.choose(name, ()) for name in "abcdef"] == chosen
    assert ranks.choose(None, [1] * 100) is None and make_ranks(1).choose("a", [1] * 2000) is None


def test_a_long_prefix_draws_requests_to_its_rank_until_that_one_is_far_busier():
    ranks, prefix = make_ranks(2, running := Counter()), [7] * 1500
    chosen = [place(ranks, running, None, [*prefix, at]) for at in range(64)]
    assert len(set(chosen[:16])) == 1 and max(Counter(chosen).values()) <= 40


def test_requests_that_vllm_placed_count_toward_a_ranks_load():
    ranks = make_ranks(2, running := Counter({0: 5}))
    assert {ranks.choose(name, ()) for name in "abcdefgh"} == {1}
    running.update({0: -5, 1: 1})
    assert ranks.choose("new", ()) == 0
