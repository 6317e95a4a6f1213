"""GRPO through rollq on real vLLM, small enough for a laptop's CPU.

A random two-layer transformer sees a digit and an arrow, and should answer with the next digit three
times: "4>" gives "555". A policy that ignores its prompt earns 0.1.

    python examples/grpo.py --seed 0                    # sample, step, publish, and again
    python examples/grpo.py --seed 0 --max-staleness 1  # the next batch is sampled during the step
    python examples/grpo.py --seed 0 --no-publish       # the control: the worker keeps its first weights
    python examples/grpo.py --seed 0 --deltas s3://bucket/grpo  # weights go through a store, as deltas
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import torch
import transformers

from rollq import Job, Sampling, SyncClient, SyncRolloutStream, collate, logprob_gap
from rollq.local.fleet import local_fleet

ARROW = 10  # The tokens 0 to 9 are the digits.
PROMPTS_PER_STEP, GROUP_SIZE, ANSWER_LENGTH = 16, 8, 3
LEARNING_RATE, CLIP = 2e-3, 0.2
ENGINE_FLAGS = [
    *("--dtype", "float32", "--skip-tokenizer-init", "--enforce-eager"),
    *("--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.2"),
]


def make_model():
    config = transformers.Qwen3Config(
        vocab_size=ARROW + 1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=64,
        max_position_embeddings=128,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def jobs(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        digit = chance.randrange(10)
        sampling = Sampling(max_tokens=ANSWER_LENGTH, seed=chance.getrandbits(32))
        yield Job(prompt=[digit, ARROW], sampling=sampling, n=GROUP_SIZE, meta=(digit + 1) % 10)


def rewards_of(group):
    """For each rollout, the share of its tokens that are right."""
    return [float((rollout.token_ids == group.meta).mean()) for rollout in group.rollouts]


def train_step(model, optimizer, groups):
    """Returns the mean reward, and the mean gap between the trainer's and the rollouts' logprobs."""
    rewards = torch.tensor([rewards_of(group) for group in groups])
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)

    batch = collate(groups, pad_id=0, device="cpu")
    logits = model(**batch.model_inputs).logits[:, :-1]
    logprobs = logits.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None]).squeeze(2)
    # The ratio is to the weights that sampled, which corrects for rollouts that are a step old.
    gap = logprob_gap(batch, logprobs)
    objective = torch.minimum(gap.ratio * advantages, gap.ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)

    optimizer.zero_grad()
    (-objective[gap.mask].mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return rewards.mean().item(), gap.metrics["rollq/gap/mean"]


def train(client, model, folder, args, delta=False):
    optimizer, rewards = torch.optim.Adam(model.parameters(), LEARNING_RATE), []
    source = jobs(args.seed, args.steps * PROMPTS_PER_STEP)
    stream = SyncRolloutStream(
        client, source, batch_size=PROMPTS_PER_STEP, max_staleness=args.max_staleness, timeout=300
    )
    for step, groups in enumerate(stream, 1):
        reward, gap = train_step(model, optimizer, groups)
        if not args.no_publish:
            client.publish_model(model, folder, delta=delta)
        rewards.append(reward)
        print(f"step {step} reward {reward:.3f} logprob_gap {gap:.1e} dropped {stream.dropped.total()}", flush=True)
    print(f"reward {statistics.mean(rewards[:5]):.3f} -> {statistics.mean(rewards[-5:]):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--max-staleness", type=int, default=0, help="above 0, training is asynchronous")
    parser.add_argument("--no-publish", action="store_true", help="never send new weights to the worker")
    parser.add_argument("--deltas", metavar="URL", help="publish deltas there; the worker then reads no local folder")
    args = parser.parse_args()
    if args.steps < 1 or args.max_staleness < 0:
        parser.error("--steps must be at least 1, and --max-staleness at least 0")

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # The other cores are the engine's.
    torch.manual_seed(args.seed)
    model = make_model()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(first := Path(folder, "first"))
        start = f"{args.deltas.rstrip('/')}/first" if args.deltas else str(first)
        if args.deltas:
            fsspec.url_to_fs(start)[0].put(f"{first}/", f"{start}/", recursive=True)
            shutil.rmtree(first)
        worker = ["--model", start, "--slots", str(PROMPTS_PER_STEP * GROUP_SIZE), "--", *ENGINE_FLAGS]
        with local_fleet(None, "grpo", worker) as fleet, SyncClient(fleet.url, "grpo") as client:
            print("starting vLLM, which takes about half a minute", file=sys.stderr)
            while client.status().obstacle:
                fleet.check()
                time.sleep(0.2)
            train(client, model, args.deltas or folder, args, delta=bool(args.deltas))


if __name__ == "__main__":
    main()
