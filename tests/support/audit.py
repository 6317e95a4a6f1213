"""Recomputing a simulated rollout from the versions that it reports."""

import numpy as np

from rollq_worker.engines.base import Routing
from rollq_worker.engines.sim import model
from rollq_worker.jobs.sample import derive_seed


def audit(result, seed, experts=None):
    """Assert that every token, logprob and expert row is right. `experts` is the model's expert count."""
    prompt = result.prompt_ids
    for index, rollout in enumerate(result.rollouts):
        edges = [0, *(span.end for span in rollout.versions)]
        assert [span.start for span in rollout.versions] == edges[:-1] and edges[-1] == len(rollout.token_ids)
        for span in rollout.versions:
            key = model.stream(prompt, derive_seed(seed, index, "sample"), span.version, result.adapter_version)
            tokens, logprobs = model.sample(key, span.start, span.end)
            where = f"job {result.id}, sample {index}, {span}"
            assert np.array_equal(rollout.token_ids[span.start : span.end], tokens), where
            assert np.array_equal(rollout.logprobs[span.start : span.end], logprobs), where
            if experts and (result.status == "done" or rollout.experts is not None):
                rows, layers, top_k = rollout.experts.shape
                assert rows == len(prompt) + len(rollout.token_ids) - 1, where
                first, last = len(prompt) + span.start - 1 if span.start else 0, len(prompt) + span.end - 1
                expected = model.route(key, Routing(layers, top_k, experts, []), first, last)
                assert np.array_equal(rollout.experts[first:last], expected), where


def versions(rollout):
    return [span.version for span in rollout.versions]
