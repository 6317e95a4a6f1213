"""The training loop of the long chaos run. It may be killed at any moment, and goes on from its own checkpoint.

Its agents are as careless as real ones: they give the reward 0 for any error. A true reward is a hash of all that the
agent has heard, so a row that lacks a turn, or holds other tokens, cannot match it.
"""

import asyncio
import json
import logging
import random
import zlib
from urllib.parse import urlsplit

import aiohttp
import msgspec
import numpy as np
import openai
import torch

from rollq import Client, EpisodeStream, Sampling, collate
from rollq_worker.engines.base import Routing
from rollq_worker.engines.sim import model

GROUP_SIZE, MAX_STALENESS, SANDBOXES, EXPERTS = 4, 4, 48, "2x2x8"
_VALUES = 20_000


def turns_of(task):
    return random.Random(task).randrange(8, 25)


def weights_at(version):
    """Each step changes a hundredth of the values."""
    return (version - (version - np.arange(_VALUES)) % 100).clip(0).astype(np.float32)


def number_of(version, values):
    """What stands for these weights in the simulated model."""
    return version + ((zlib.crc32(values.tobytes()) & 0xFFFFFF) << 32) if version else 0


def reward_of(text):
    return 1 + zlib.crc32(text.encode()) % 2**20


def transcript(messages):
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


class Agents:
    def __init__(self, gateways, http):
        self._gateways, self._http, self._sandboxes = gateways, http, asyncio.Semaphore(SANDBOXES)
        self._sdk = openai.AsyncOpenAI(api_key="unused")

    async def solve(self, episode, task):
        chat = self._through_the_sdk if task % 100 == 0 else self._through_plain_http
        messages = [{"role": "user", "content": f"task {task}"}]
        async with self._sandboxes:
            try:
                for turn in range(turns_of(task)):
                    reply = await chat(episode.base_url, messages)
                    messages += {"role": "assistant", "content": reply}, {"role": "user", "content": f"tool {turn}"}
                    if turn == task % 64:
                        await episode.reward_turn(reward_of(reply))
                if task % 8 == 0:
                    await episode.log(turns=turns_of(task))
            except Exception:
                return 0
        return reward_of(transcript(messages[:-1]))

    async def _through_the_sdk(self, url, messages):
        answer = await self._sdk.with_options(base_url=url).chat.completions.create(model="policy", messages=messages)
        return answer.choices[0].message.content

    async def _through_plain_http(self, url, messages):
        """It tries as often as an SDK, at a small part of the cost, and stands in for the load balancer too."""
        body, path = msgspec.json.encode({"model": "policy", "messages": messages}), urlsplit(url).path
        for tries in range(3):
            headers = {"content-type": "application/json", "x-stainless-retry-count": str(tries)}
            for port in random.sample(self._gateways, len(self._gateways)):
                try:
                    url = f"http://127.0.0.1:{port}{path}/chat/completions"
                    async with self._http.post(url, data=body, headers=headers) as reply:
                        if reply.status < 500 and reply.status != 429:
                            return msgspec.json.decode(await reply.read())["choices"][0]["message"]["content"]
                except aiohttp.ClientConnectorError:
                    continue
                except aiohttp.ClientError:
                    pass
                break
            await asyncio.sleep(0.5 * 2**tries)
        raise ConnectionError


def problem_of(episode, batch, row, version, numbers):
    """What is wrong with one episode, as it reaches the loss in this row of the batch."""
    task, size = episode.task, int(batch.attention_mask[row].sum())
    ids, in_loss = batch.input_ids[row, :size], batch.loss_mask[row, :size]
    if len(episode.turns) != turns_of(task) or batch.reward[row] != reward_of(bytes(ids.tolist()).decode()):
        return f"its {len(episode.turns)} turns of {turns_of(task)} do not match its reward {episode.reward}"
    if episode.info != ({"turns": turns_of(task)} if task % 8 == 0 else {}):
        return f"it has logged {episode.info}"
    sampled, routing = np.zeros(size, bool), Routing(*map(int, EXPERTS.split("x")), [])
    for index, turn in enumerate(episode.turns):
        (rollout,), start = turn.rollouts, len(turn.prompt_ids)
        reply = slice(start, start + rollout.token_count)
        wanted = reward_of(bytes(ids[reply].tolist()).decode()) if index == task % 64 else 0
        if (batch.turn_reward[row, reply] != wanted).any():
            return f"turn {index} has the wrong reward"
        for span in rollout.versions:
            if not 0 <= version - span.version <= MAX_STALENESS:
                return f"turn {index} is from version {span.version}, and the trainer is at {version}"
            key = model.stream(ids[:start].astype(np.int32), turn.sampling.seed, numbers(span.version))
            tokens, logprobs = model.sample(key, span.start, span.end)
            part, routed = (
                slice(start + span.start, start + span.end),
                slice(start + span.start - 1, start + span.end - 1),
            )
            if not (np.array_equal(ids[part], tokens) and np.array_equal(batch.logprobs[row, part], logprobs)):
                return f"turn {index} has other tokens or logprobs than version {span.version} gives"
            if not np.array_equal(batch.experts[row, routed], model.route(key, routing, routed.start, routed.stop)):
                return f"turn {index} has other experts than version {span.version} gives"
            sampled[part] = True
    return None if np.array_equal(in_loss, sampled) else "its loss mask is wrong"


def audit(groups, version):
    episodes, known = [episode for group in groups for episode in group], {}
    if unsound := [one for one in episodes if one.status != "done" or len(one.branches) != 1]:
        return [f"task {one.task}: {one!r} has the rows {one.branches}" for one in unsound]
    batch = collate(groups, pad_id=0, padding="right")

    def numbers(version):
        if version not in known:
            known[version] = number_of(version, weights_at(version))
        return known[version]

    found = ((one, problem_of(one, batch, row, version, numbers)) for row, one in enumerate(episodes))
    return [f"task {one.task}, episode {one.id}: {problem}" for one, problem in found if problem]


async def train(url, balancer, gateways, folder, tasks, batch_size):
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    saved, journal = folder / "checkpoint.json", (folder / "steps.jsonl").open("a", buffering=1)
    journal.write("\n")

    def note(**line):
        journal.write(json.dumps(line) + "\n")

    async def publish(**options):
        pairs = [("weight", torch.from_numpy(weights_at(step)))]
        options |= {"version": step, "config": {"model_type": "simulated"}, "delta": True, "dtype": "float32"}
        await client.publish_model(pairs, folder / "weights", **options)

    async with Client(url, "chaos") as client, aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(600)) as http:
        stream = EpisodeStream(
            client,
            range(tasks),
            Agents(gateways, http).solve,
            group_size=GROUP_SIZE,
            batch_size=batch_size,
            max_staleness=MAX_STALENESS,
            sampling=Sampling(max_tokens=12, seed=0),
            gateway=balancer,
            on_drop=lambda task, reason: note(problems=[f"task {task} was dropped as {reason}"]),
        )
        step = 0
        if saved.exists():
            step = (state := json.loads(saved.read_text()))["step"]
            await publish(rollback=True)
            stream.load_state_dict(state)
        async for groups in stream:
            problems, step = audit(groups, step), step + 1
            turns = sum(len(episode.turns) for group in groups for episode in group)
            note(step=step, tasks=[group[0].task for group in groups], turns=turns, problems=problems)
            await publish(rollback=not saved.exists())
            (folder / "next.json").write_text(json.dumps(state := stream.state_dict()))
            (folder / "next.json").replace(saved)
            await stream.ack(state)
