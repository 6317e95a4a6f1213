"""Two tenants train a LoRA each with the Tinker SDK, at the same time. It prints a line of JSON for each step."""

import asyncio
import json
import sys

import numpy as np
import tinker
from tinker import types

PROMPT, SAMPLES, TOKENS = [5, 17, 99, 31], 16, 4
# The tenants want opposite things, so neither could learn from the other's adapter.
REWARDS = {"low": lambda token: token < 100, "high": lambda token: 156 <= token < 256}


def datum(sequence, advantage):
    tokens, prompt = PROMPT + list(sequence.tokens), [0.0] * (len(PROMPT) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": prompt + list(sequence.logprobs),
        "advantages": prompt + [advantage] * len(sequence.tokens),
    }
    return types.Datum(model_input=types.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


async def train(service, model, tenant, seed, steps):
    trainer = await service.create_lora_training_client_async(model, seed=seed)
    for step in range(steps):
        sampler = await trainer.save_weights_and_get_sampling_client_async()
        sampling = types.SamplingParams(max_tokens=TOKENS, seed=1000 * seed + SAMPLES * step)
        sequences = (await sampler.sample_async(types.ModelInput.from_ints(PROMPT), SAMPLES, sampling)).sequences
        first = PROMPT + list(sequences[0].tokens)
        scores = await sampler.compute_logprobs_async(types.ModelInput.from_ints(first))
        rewards = np.array([sum(map(REWARDS[tenant], one.tokens)) / TOKENS for one in sequences])
        data = [datum(one, float(reward - rewards.mean())) for one, reward in zip(sequences, rewards, strict=True)]
        passed = await trainer.forward_backward_async(data, "importance_sampling")
        stepped = await trainer.optim_step_async(types.AdamParams(learning_rate=2e-3))
        own = [np.array(output["logprobs"].data) for output in (await passed).loss_fn_outputs]
        await stepped
        gaps = [row[len(PROMPT) - 1 :] - one.logprobs for row, one in zip(own, sequences, strict=True)]
        gap = np.abs(np.concatenate([*gaps, own[0] - scores[1:]])).max()
        print(json.dumps({"tenant": tenant, "step": step, "reward": rewards.mean(), "gap": gap}), flush=True)


async def main(url, model, steps):
    service = tinker.ServiceClient(base_url=url, api_key="tml-unused")
    await asyncio.gather(*(train(service, model, tenant, seed, int(steps)) for seed, tenant in enumerate(REWARDS, 1)))


asyncio.run(main(*sys.argv[1:]))
