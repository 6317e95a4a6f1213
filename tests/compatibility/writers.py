"""The programs that wrote the samples. make_samples.py runs each with a release's code, on an empty Redis and folder.

The tests import the jobs and tasks from here, as a restarted program would have them again, so never change those.
"""

import asyncio
import contextlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import rollq
from rollq import Client, Job, Sampling

SHORT = Sampling(max_tokens=8, seed=1)
BEGUN = Job(id="begun", prompt=[1], sampling=Sampling(max_tokens=2000, seed=1), n=2)
KINDS_OF_JOB = [
    Job(id="text", prompt="é", sampling=SHORT, meta={"gold": [1, None]}),
    Job(id="chat", prompt=[{"role": "user", "content": "hi"}], sampling=SHORT, n=2, priority=-1),
]
EXPERTS = "2x2x8"
# fsspec finds these from the working folder, so the pointers in Redis name no machine's path.
STORE, WEIGHTS = "local://store", "local://weights"
OUTPUTS = ["out.jsonl", "out.parquet", "out/"]
TASKS = ["a", "b", "c"]
EPISODE_STREAM = {"group_size": 2, "batch_size": 1, "max_staleness": 2, "sampling": SHORT, "timeout": 30}
ROLLOUT_STREAM = {"batch_size": 4, "max_staleness": 1, "timeout": 30}


def stream_jobs():
    return (Job(prompt=f"{index} + {index} =", sampling=SHORT, n=2, meta=index) for index in range(16))


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_prompts(count):
    write_lines("prompts.jsonl", [{"id": i, "prompt": f"question {i}", "gold": i} for i in range(count)])


def user(text):
    return {"role": "user", "content": text}


def command(*arguments, status=0):
    run = subprocess.run([sys.executable, "-m", "rollq", *map(str, arguments)], capture_output=True, text=True)
    assert run.returncode == status, run.stderr
    return run.stdout


async def _until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.005)


async def _until_done(client, count):
    async def are_done():
        return (await client.status()).done >= count

    await _until(are_done)


async def _begin(client):
    async def has_tokens():
        return (await client.jobs("begun"))[0].tokens

    await client.submit(BEGUN)
    await _until(has_tokens)


@contextlib.asynccontextmanager
async def _worker(client, *flags):
    usual = ["--engine", "sim", "--name", "old", "--grace", "0", "--sim-step-ms", "2", "--checkpoint-interval", "0.03"]
    process = subprocess.Popen([sys.executable, "-m", "rollq_worker", *usual, *flags])
    try:
        await client.wait_for_workers(timeout=60)
        yield
    finally:
        process.terminate()
        process.wait()


async def queue(client):
    # The simulated engine of the first release ignores a checkpoint's files, so all releases agree only on none.
    Path("version0").mkdir()
    Path("adapter").mkdir()
    async with _worker(client, "--sim-experts", EXPERTS):
        await client.configure(max_queued=77)
        await client.update_weights(3, "version0")
        await client.load_adapter("a", 5, "adapter")
        ended = await client.submit([Job(id=f"ended{i}", prompt=[i], sampling=SHORT) for i in range(3)])
        Path("results.pickle").write_bytes(pickle.dumps(await ended.results(30)))
        # One result is acknowledged, one is delivered, and the rest wait for the group.
        group = client.consume("trainer")
        await client.ack("trainer", (await anext(group)).id)
        await anext(group)
        await client.submit(Job(id="unread", prompt=[4], sampling=SHORT))
        await _until_done(client, 4)
        await _begin(client)
        await client.pause("handback")
        waiting = Job(id="waiting", prompt=[7] * 20_000, sampling=SHORT, min_version=4, tag="t", session="s")
        await client.submit([waiting, Job(id="tuned", prompt="hi", adapter="a", sampling=SHORT), *KINDS_OF_JOB])
        await client.submit(Job(id="cancelled", prompt=[5], sampling=SHORT))
        await client.cancel(["cancelled"])
    Path("jobs.pickle").write_bytes(pickle.dumps(KINDS_OF_JOB))


async def store(client):
    async with _worker(client, "--sim-experts", EXPERTS, "--store", STORE, "--store-above", "0"):
        await client.submit(Job(id="ended", prompt=[1], sampling=SHORT))
        await _until_done(client, 1)
        await _begin(client)


async def rollout_stream(client):
    async with _worker(client):
        archive = {"archive": "archive"} if hasattr(rollq.RolloutStream, "set_rewards") else {}
        stream = rollq.RolloutStream(client, stream_jobs(), **ROLLOUT_STREAM, **archive)
        groups = await anext(stream)
        if archive:
            stream.set_rewards([[group.meta, group.meta + 0.5] for group in groups])
        Path("saved.json").write_text(json.dumps({"seen": [g.meta for g in groups], "state": stream.state_dict()}))
        await _until_done(client, 8)


class _Numbers:
    """Random numbers with the methods that `publish_model` calls."""

    model = None

    def __init__(self):
        self.chance = np.random.default_rng(0)
        self.tensors = {name: self.chance.normal(size=(32, 16)).astype(np.float16) for name in ("a", "b")}

    def step(self):
        for tensor in self.tensors.values():
            tensor.flat[self.chance.integers(tensor.size, size=5)] += 1

    def config_files(self, _dtype):
        return {"config.json": b"{}"}

    def save_pretrained(self, folder):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "config.json").write_text("{}")
        save_file(self.tensors, Path(folder, "model.safetensors"))

    def stored_tensors(self, dtype):
        import torch

        return [(name, torch.from_numpy(tensor), dtype) for name, tensor in self.tensors.items()]


async def whole_weights(client):
    numbers = _Numbers()
    async with _worker(client):
        for _ in range(2):
            numbers.step()
            await client.publish_model(numbers, "weights")
    save_file(numbers.tensors, "expected.safetensors")


async def delta_weights(client):
    numbers = _Numbers()
    async with _worker(client):
        for _ in range(3):
            numbers.step()
            await client.publish_model(numbers, WEIGHTS, delta=True, dtype="float16")
    save_file(numbers.tensors, "expected.safetensors")


async def outputs(client):
    write_prompts(5)
    async with _worker(client):
        for output in OUTPUTS:
            command("run", "prompts.jsonl", "-o", output, "--max-tokens", 8, "--seed", 1)
    await client.purge()


async def submitted(client):
    line = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "hi"}}
    write_lines("batch.jsonl", [line | {"custom_id": "good"}, line | {"custom_id": "bad", "url": "/nowhere"}])
    async with _worker(client):
        command("submit", "batch.jsonl", "--tag", "batch")
        command("collect", "batch", "-o", "collected.jsonl", status=1)
        write_prompts(2)
        command("submit", "prompts.jsonl", "--tag", "rows", "--max-tokens", 8, "--seed", 1)
        command("collect", "rows", "-o", "rows.jsonl")
    write_prompts(4)
    command("submit", "prompts.jsonl", "--tag", "rows", "--max-tokens", 8, "--seed", 1)


async def episodes(client):
    transcripts = {}
    async with _worker(client, "--sim-experts", EXPERTS):
        for id in ("ended", "open"):
            episode, messages = await client.episode(id, sampling=SHORT), [user(id)]
            for _ in range(2):
                messages += [await episode.chat(messages), user("go on")]
            transcripts[id] = messages
            if id == "ended":
                await episode.finish(0.75)
    Path("transcripts.json").write_text(json.dumps(transcripts))


async def episode_stream(client):
    """Task a is yielded, b has ended, and the agents of c are between their two turns when the state is saved."""
    first_replies, a_is_yielded = {}, asyncio.Event()

    async def solve(episode, task):
        first = await episode.chat([user(task)])
        first_replies[episode.id] = first["content"]
        if task != "a":
            await (a_is_yielded if task == "b" else asyncio.Event()).wait()
        await episode.chat([user(task), first, user("go on")])
        return TASKS.index(task) + 0.5

    async def b_has_ended():
        return sum([(await client.episode(id)).status == "done" for id in first_replies]) == 4

    async with _worker(client):
        stream = rollq.EpisodeStream(client, TASKS, solve, archive="archive", **EPISODE_STREAM)
        await anext(stream)
        a_is_yielded.set()
        await _until_done(client, 10)
        await _until(b_has_ended)
        Path("saved.json").write_text(json.dumps({"first_replies": first_replies, "state": stream.state_dict()}))
        await stream.close()


async def _write(name):
    async with Client() as client:
        # A century, so that no sample is ever past its retention.
        await client.configure(retention=100 * 365 * 86_400)
        await globals()[name](client)


if __name__ == "__main__":
    assert Path(rollq.__file__).is_relative_to(sys.argv[2]), "this is not the release's rollq"
    asyncio.run(_write(sys.argv[1]))
