"""On-policy distillation through rollq on real vLLM, with two FSDP2 ranks, small enough for a laptop's CPU.

The teacher counts on from a digit, and the student is random. Each is served on a queue of its own. The student
samples, the teacher scores those tokens, and the ranks push the student toward the tokens that the teacher likes.

    python examples/distill.py --seed 0               # this runs itself under torchrun --nproc-per-node 2
    python examples/distill.py --seed 0 --no-publish  # the control: the worker keeps the first student

`kl` is the served student's logprob less the teacher's, averaged over fresh samples of that student. It estimates
KL(student || teacher) for each token without bias, and both of its terms come from vLLM.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from rollq import Job, Sampling, SyncClient, SyncRolloutStream, logprob_gap, pack
from rollq.local.fleet import local_fleet

PROMPTS_PER_STEP, GROUP_SIZE, MAX_TOKENS, LEARNING_RATE = 16, 2, 128, 2e-3
ENGINE_FLAGS = [
    *("--dtype", "float32", "--skip-tokenizer-init", "--enforce-eager"),
    *("--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.2"),
]


def make_model(layers):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "max_position_embeddings": 128}
    shape = {"num_hidden_layers": layers, "num_attention_heads": 1, "num_key_value_heads": 1}
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=10, **sizes, **shape))


def make_teacher():
    """It learns to go on with the next digit, and now and then to skip one."""
    teacher = make_model(layers=3)
    optimizer = torch.optim.Adam(teacher.parameters(), LEARNING_RATE)
    for _ in range(60):
        digits = (torch.randint(10, (16, 1)) + (1 + (torch.rand(16, 24) < 0.2)).cumsum(1)) % 10
        optimizer.zero_grad()
        teacher(digits, labels=digits).loss.backward()
        optimizer.step()
    return teacher


@contextlib.contextmanager
def serving(student, teacher, folder):
    """Start a Redis and a worker for each model, and yield the URL of that Redis."""
    with contextlib.ExitStack() as stack:
        url, fleets = None, {}
        for queue, model in (("student", student), ("teacher", teacher)):
            model.save_pretrained(first := str(Path(folder, queue)))
            fleets[queue] = stack.enter_context(local_fleet(url, queue, ["--model", first, "--", *ENGINE_FLAGS]))
            url = fleets[queue].url
        print("starting vLLM twice, which takes about a minute", file=sys.stderr)
        for queue, fleet in fleets.items():
            with SyncClient(url, queue) as client:
                while client.status().obstacle:
                    fleet.check()
                    time.sleep(0.2)
        yield url


def jobs(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        sampling = Sampling(max_tokens=chance.randint(2, 20), seed=chance.getrandbits(32))
        yield Job(prompt=[chance.randrange(10)], sampling=sampling, n=GROUP_SIZE)


def train_step(model, optimizer, micro_batches):
    """Returns the KL, and the mean gap between the trainer's and the rollouts' logprobs, both over all ranks."""
    figures = torch.zeros(2)
    optimizer.zero_grad()
    for micro in micro_batches:
        logits = model(**micro.model_inputs).logits[:, :-1]
        logprobs = logits.log_softmax(-1).gather(2, micro.input_ids[:, 1:, None]).squeeze(2)
        gap, kl = logprob_gap(micro, logprobs), (micro.logprobs - micro.scores["teacher"].logprobs)[:, 1:]
        loss = (gap.ratio * kl)[gap.mask].sum() / micro.total_loss_tokens
        # FSDP averages the ranks' gradients, and the whole batch's gradient is their sum.
        (loss * dist.get_world_size()).backward()
        figures += torch.stack([kl[gap.mask].sum(), gap.gap.detach().abs().sum()]) / micro.total_loss_tokens
    optimizer.step()
    dist.all_reduce(figures)
    return figures.tolist()


def train(model, client, teacher, folder, args):
    """Rank 0 alone has a stream. It hands each rank its micro-batches."""
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, kls, is_first = torch.optim.Adam(model.parameters(), LEARNING_RATE), [], dist.get_rank() == 0
    if is_first:
        source, options = jobs(args.seed, args.steps * PROMPTS_PER_STEP), {"max_staleness": 0, "timeout": 300}
        stream = SyncRolloutStream(client, source, batch_size=PROMPTS_PER_STEP, score={"teacher": teacher}, **options)
    for step in range(1, args.steps + 1):
        shares = pack(next(stream), ranks=dist.get_world_size(), max_tokens=MAX_TOKENS) if is_first else []
        dist.scatter_object_list(own := [None], list(shares) or None)
        kl, gap = train_step(model, optimizer, [micro.to("cpu") for micro in own[0]])
        if not args.no_publish:
            client.publish_model(model, folder)
        kls.append(kl)
        if is_first:
            print(f"step {step} kl {kl:.3f} logprob_gap {gap:.1e} micro_batches {len(own[0])}", flush=True)
    if is_first:
        print(f"kl {statistics.mean(kls[:3]):.3f} -> {statistics.mean(kls[-3:]):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--no-publish", action="store_true", help="never send new weights to the student's worker")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if "RANK" not in os.environ:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        os.execv(sys.executable, [sys.executable, *torchrun, *sys.argv])

    transformers.logging.disable_progress_bar()
    # `make setup` may have put a Redis here. Without one the private server is fakeredis, which is much slower.
    os.environ["PATH"] += f"{os.pathsep}{sys.prefix}/tools/redis7/bin"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo")
    torch.manual_seed(args.seed)
    student, shared = make_model(layers=2), [None, None]
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            shared = [stack.enter_context(serving(student, make_teacher(), folder)), folder]
        dist.broadcast_object_list(shared)
        url, folder = shared
        with SyncClient(url, "student") as client, SyncClient(url, "teacher") as teacher:
            train(student, client, teacher, folder, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
