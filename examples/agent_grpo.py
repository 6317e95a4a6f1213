"""GRPO for an agent that calls a tool, through the OpenAI SDK and real vLLM, small enough for a laptop's CPU.

The user asks what is in one of three boxes. Only the `open` tool knows, and the boxes are filled anew for each task.
A random two-layer transformer must learn to open the right box, and then to pass on what the tool has said.

    python examples/agent_grpo.py --seed 0
    python examples/agent_grpo.py --seed 0 --no-publish  # the control: the worker keeps its first weights
    python examples/agent_grpo.py --redis URL --folder SHARED  # on your own workers, whose flags it prints
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

import openai
import tokenizers
import torch
import transformers

from rollq import Client, EpisodeStream, Sampling, collate
from rollq.local.fleet import local_fleet

BOXES, THINGS = ["A", "B", "C"], ["cat", "hat", "pen"]
TOOLS = [{"type": "function", "function": {"name": "open", "parameters": {"properties": {"box": {"enum": BOXES}}}}}]
TASKS_PER_STEP, GROUP_SIZE, LEARNING_RATE = 6, 8, 1.5e-3
CALL = '<tool_call>{"name": "open", "arguments": {"box": "%s"}}</tool_call>'
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}" + CALL % "{{ call.function.arguments.box }}" + "{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
ENGINE_FLAGS = [
    *("--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.2"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
]
SDK = openai.AsyncOpenAI(api_key="unused")


async def solve(episode, task):
    """An ordinary tool loop, which knows nothing of rollq but a URL. It returns the reward."""
    asked, contents = task
    api, messages = SDK.with_options(base_url=episode.base_url), [{"role": "user", "content": asked}]
    opened = []
    for _ in range(3):
        reply = (await api.chat.completions.create(model="policy", messages=messages, tools=TOOLS)).choices[0].message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            opened.append(json.loads(call.function.arguments)["box"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": contents[opened[-1]]})
    return 0.0 if opened[:1] != [asked] else 1.0 if reply.content == contents[asked] else 0.3


def tasks(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        yield chance.choice(BOXES), {box: chance.choice(THINGS) for box in BOXES}


def make_model(folder):
    """A whole tool call is one word of its vocabulary, or a random model would never make one."""
    words = ["<user>", "<assistant>", "<tool>", *BOXES, *THINGS, *(CALL % box for box in BOXES), "<end>"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<end>"))
    core.add_tokens(words)
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "max_position_embeddings": 128}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=len(words), **sizes, **shape))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def train_step(model, optimizer, groups):
    """Returns the mean reward, and the mean gap between the trainer's and the episodes' logprobs."""
    batch = collate(groups, pad_id=0, device="cpu")
    distributions = model(**batch.model_inputs).logits[:, :-1].log_softmax(-1)
    logprobs = distributions.gather(2, batch.input_ids[:, 1:, None]).squeeze(2)
    gap, sampled = logprobs - batch.logprobs[:, 1:], batch.loss_mask[:, 1:]
    # A bonus for entropy keeps the policy from settling on one box.
    objective = gap.exp() * batch.advantage[:, None] - 0.03 * (distributions.exp() * distributions).sum(-1)

    optimizer.zero_grad()
    (-objective[sampled].mean()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return batch.reward.mean().item(), gap[sampled].abs().mean().item()


async def train(url, model, folder, args, fleet=None):
    optimizer, rewards = torch.optim.Adam(model.parameters(), LEARNING_RATE), []
    async with Client(url, "agents") as client:
        if (await client.status()).version:
            sys.exit("the queue `agents` has an earlier run's weights; give --redis an unused database, as in URL/1")
        while fleet and (await client.status()).obstacle:
            fleet.check()
            await asyncio.sleep(0.2)
        source, sampling = tasks(args.seed, args.steps * TASKS_PER_STEP), Sampling(max_tokens=1, seed=args.seed)
        sizes = {"group_size": GROUP_SIZE, "batch_size": TASKS_PER_STEP}
        async for groups in EpisodeStream(client, source, solve, **sizes, max_staleness=0, sampling=sampling):
            reward, gap = train_step(model, optimizer, groups)
            if not args.no_publish:
                await client.publish_model(model, folder)
            rewards.append(reward)
            print(f"step {len(rewards)} reward {reward:.3f} logprob_gap {gap:.1e}", flush=True)
    print(f"reward {statistics.mean(rewards[:5]):.3f} -> {statistics.mean(rewards[-5:]):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--no-publish", action="store_true", help="never send new weights to the worker")
    parser.add_argument("--redis", metavar="URL", help="use the workers of this Redis, and start none")
    parser.add_argument("--folder", help="keep the weights under this folder, which the workers must see")
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    if (args.redis or args.folder) and not os.path.isdir(args.folder or ""):
        parser.error("give --folder an existing folder that the workers can read")

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # The other cores are the engine's.
    # `make setup` may have put a Redis here. Without one the private server is fakeredis, which is much slower.
    os.environ["PATH"] += f"{os.pathsep}{sys.prefix}/tools/redis7/bin"
    torch.manual_seed(args.seed)
    with tempfile.TemporaryDirectory(dir=args.folder and os.path.abspath(args.folder)) as folder:
        model = make_model(first := Path(folder, "first"))
        flags = ["--queue", "agents", "--model", str(first), "--slots", "64", "--", *ENGINE_FLAGS]
        if args.redis:
            print("start workers with:", shlex.join(flags), file=sys.stderr)
            asyncio.run(train(args.redis, model, folder, args))
        else:
            print("starting vLLM, which takes about half a minute", file=sys.stderr)
            with local_fleet(None, "agents", flags) as fleet:
                asyncio.run(train(fleet.url, model, folder, args, fleet))


if __name__ == "__main__":
    main()
