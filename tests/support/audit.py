"""Recomputing a simulated rollout from the versions that it reports, and from the files of those versions."""

import json
from pathlib import Path

import numpy as np

from rollq_worker.engines.base import Routing, derive_seed
from rollq_worker.engines.sim import model

CHECKPOINT = Path(__file__).with_name("checkpoint")


def usual_folder(version):
    """Most tests publish a copy of `CHECKPOINT` as every version after the first."""
    return CHECKPOINT if version else None


def own_folder(root, version):
    """A checkpoint that differs from those of all other versions. That of the starting model is empty."""
    folder = Path(root) / f"version{version}"
    if not folder.exists():
        folder.mkdir()
        if version:
            (folder / "config.json").write_text(json.dumps({"version": version}))
    return folder


def audit(result, seed, experts=None, folder_of=usual_folder):
    """Assert that every token, logprob and expert row is right. `experts` is the model's expert count."""
    prompt = result.prompt_ids
    adapter = None if result.adapter_version is None else model.weights(result.adapter_version, CHECKPOINT)
    for index, rollout in enumerate(result.rollouts):
        edges = [0, *(span.end for span in rollout.versions)]
        assert [span.start for span in rollout.versions] == edges[:-1] and edges[-1] == len(rollout.token_ids)
        for span in rollout.versions:
            weights = model.weights(span.version, folder_of(span.version))
            key = model.stream(prompt, derive_seed(seed, index, "sample"), weights, adapter)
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
