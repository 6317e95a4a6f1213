"""A trainer that samples, takes a step and publishes, twice over, and checks every rollout against its own model."""

import sys

import torch
import transformers

from rollq import Sampling, SyncClient
from tests.support.models import assert_matches, long_prompt

if __name__ == "__main__":
    url, queue, start, checkpoints = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(start)
    optimiser, version = torch.optim.Adam(model.parameters(), lr=1e-3), 0
    with SyncClient(url, queue) as client:
        for _ in range(3):
            (group,) = client.generate([long_prompt(0)], Sampling(max_tokens=12), n=4, experts=True, timeout=120)
            assert_matches(group, {version: model})
            print("matched version", version)
            best = max(group.rollouts, key=lambda rollout: rollout.token_ids.mean())
            ids = torch.tensor([[*group.prompt_ids.tolist(), *best.token_ids.tolist()]])
            model(input_ids=ids, labels=ids).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            version = client.publish_model(model, checkpoints, timeout=120)
