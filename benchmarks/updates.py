"""Weight updates of a model that is trained by real steps, served by real vLLM and sent through a real S3 server."""

import contextlib
import os
import time
from pathlib import Path

import fsspec
import torch
import transformers

from benchmarks.harness import IMPORTS, Timer, alternate, bench, ratios, sized, spread
from benchmarks.probes import Probe
from benchmarks.real_engine import ON_GPU, dense_model, set_up_vllm
from rollq import Job, Sampling, collate
from tests.support.servers import Proxy
from tests.support.stores import BUCKET, S3Server
from tests.support.waiting import freeze_after_progress

LINK = 20_000_000
STEPS = ROUNDS = sized(3, 1)
# A rollout must outlast an update, and a tiny model makes its tokens fast.
OUTLASTING = sized(128, 1900)
DELTA = {"delta": True, "dtype": "bfloat16"}
FLAGS = [
    "--dtype",
    "bfloat16",
    "--max-model-len",
    sized("1024", "2048"),
    "--max-num-seqs",
    "16",
    "--gpu-memory-utilization",
    "0.2",
]
FLAGS += [] if ON_GPU else ["--enforce-eager", "--no-enable-chunked-prefill", "--kv-cache-memory-bytes", "1G"]
TOPICS = ("the sea", "a city", "winter", "music", "a dog", "bread", "trains", "the moon", "a garden", "sleep")


class Trainer:
    """GRPO with AdamW on float32 master weights. The reward is the share of distinct letters in an answer."""

    def __init__(self, client, folder):
        self.client, self.steps = client, 0
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model.to("cuda" if ON_GPU else "cpu")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6)

    async def step(self, learning_rate=1e-6):
        self.steps += 1
        chat = [{"role": "user", "content": f"Write a sentence about {TOPICS[self.steps % len(TOPICS)]}."}]
        groups = await self.client.generate([chat], Sampling(max_tokens=24, seed=self.steps), n=8)
        rewards = torch.tensor([len(set(r.text)) / max(1, len(r.text)) for r in groups[0].rollouts])
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None].to(self.model.device)
        batch = collate(groups, pad_id=0, device=self.model.device)
        logits = self.model(batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
        logprobs = logits.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None]).squeeze(2)
        (-((logprobs - batch.logprobs[:, 1:]).exp() * advantages)[batch.loss_mask[:, 1:]].mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def age(self):
        """Masters that came from bfloat16 lie midway between two rounding edges. After many steps they lie anywhere."""
        for parameter in self.model.parameters():
            noise = torch.randint_like(bits := parameter.view(torch.int32), -(2**15) + 1, 2**15)
            bits.copy_(parameter.bfloat16().float().view(torch.int32) + noise * (parameter.bfloat16() != 0))

    def served(self):
        return [parameter.detach().bfloat16() for parameter in self.model.parameters()]


def compared(ours, theirs):
    return f"{spread(ratios(ours, theirs))}; {spread(ours)} against {spread(theirs)} s"


async def bytes_of_a_step(trainer, url, learning_rate, whole):
    shares, sizes = [], []
    for _ in range(STEPS):
        before = trainer.served()
        await trainer.step(learning_rate)
        changed = sum(int((old != new).sum()) for old, new in zip(before, trainer.served(), strict=True))
        shares.append(100 * changed / trainer.model.num_parameters())
        await trainer.client.publish_model(trainer.model, url, **DELTA)
        sizes.append((await trainer.client.status()).workers[0].last_update.bytes)
    megabytes = spread([size / 1e6 for size in sizes])
    return f"1/{spread([whole / size for size in sizes])}; {megabytes} MB for {spread(shares)}% of the values"


async def to_the_first_token(trainer, url):
    """The sides cannot take turns, because a whole checkpoint from elsewhere ends a chain of deltas."""
    times = {}
    for name, options in (("delta", DELTA), ("whole", {"dtype": "bfloat16"})):
        for _ in range(ROUNDS):
            await trainer.step()
            with Timer() as timer:
                version = await trainer.client.publish_model(trainer.model, url, wait=False, **options)
                await trainer.client.generate([[1, 2, 3]], Sampling(max_tokens=1), min_version=version)
            times.setdefault(name, []).append(timer.seconds)
    return compared(times["delta"], times["whole"])


def start_directly(model, flags):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.async_llm import AsyncLLM

    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(
        ["--model", model, "--disable-log-stats", *flags]
    )
    return AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(parsed))


async def standstill(trainer, url, folder):
    client, llm, redone = trainer.client, start_directly(folder, FLAGS), []

    async def ask(method, *args):
        ((answer,),) = (await client.collective_rpc(method, args)).values()
        return answer

    async def through_rollq(_):
        await trainer.step()
        computed = await ask("computed_tokens")
        batch = await client.submit(
            Job(prompt=range(100, 164), sampling=Sampling(max_tokens=OUTLASTING, ignore_eos=True))
        )
        await freeze_after_progress(client, batch.ids)
        await client.resume()
        since = time.time()
        await client.publish_model(trainer.model, url, mode="interrupt", keep_cache=True, **DELTA)
        (rollout,) = (await batch.results())[0].rollouts
        assert [span.stale_cache for span in rollout.versions] == [False, True]
        redone.append(await ask("computed_tokens") - computed - (64 + OUTLASTING - 1))
        return await ask("longest_standstill", since)

    async def bare(_):
        with Timer() as timer:
            await llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        return timer.seconds

    async def paused(_):
        with Timer() as timer:
            await llm.pause_generation(mode="keep", clear_cache=False)
            await bare(_)
            await llm.resume_generation()
        return timer.seconds

    try:
        times = await alternate({"rollq": through_rollq, "bare": bare, "paused": paused}, ROUNDS)
    finally:
        llm.shutdown()
    for peer, label in (("bare", "vLLM's reload_weights"), ("paused", "the same between pause and resume")):
        yield f"the engine's standstill / {label}", compared(times["rollq"], times[peer])
    yield "tokens computed again with keep_cache", spread(redone)


async def weights():
    """SmolLM2-135M in bfloat16: deltas through S3, and the engine's standstill."""
    set_up_vllm()
    transformers.logging.disable_progress_bar()
    async with bench() as b, contextlib.AsyncExitStack() as stack:
        folder, url = dense_model(b), f"s3://{BUCKET}/run"
        whole = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        link = await stack.enter_async_context(Proxy(stack.enter_context(S3Server(b.folder / "s3")).port))
        link.bytes_per_second, os.environ["AWS_ENDPOINT_URL"] = LINK, f"http://127.0.0.1:{link.port}"
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        probes = ("--worker-extension-cls", "tests.vllm.engine_weights.Extension")
        options = {"engine": "vllm", "model": folder, "allow_rpc": "computed_tokens,longest_standstill", "lease": 600}
        # A rollout shows its progress only at a checkpoint, and must be caught before it ends.
        options["checkpoint_interval"] = sized(0.3, 0.02)
        await b.fleet.spawn(b.client, *FLAGS, *probes, environment=IMPORTS, **options)
        trainer = Trainer(b.client, folder)
        for _ in range(STEPS):
            await trainer.step()
        probe = Probe()
        for _ in range(2):
            await b.client.publish_model(trainer.model, url, **DELTA)
        yield "the trainer's extra memory / one served copy", f"{probe.stop() / whole:.2f}"
        yield "bytes of a step at 1e-6", await bytes_of_a_step(trainer, url, 1e-6, whole)
        async for row in standstill(trainer, url, folder):
            yield row
        yield "time to the first token, delta / whole", await to_the_first_token(trainer, url)
        # The remaining rows count bytes, so they need not wait for the link.
        link.bytes_per_second = None
        await b.client.publish_model(trainer.model, url, **DELTA)
        yield "bytes of a step at 1e-5", await bytes_of_a_step(trainer, url, 1e-5, whole)
        trainer.age()
        await b.client.publish_model(trainer.model, url, **DELTA)
        for rate in (1e-6, 1e-5):
            yield f"bytes of a step at {rate:.0e}, late in a run", await bytes_of_a_step(trainer, url, rate, whole)
