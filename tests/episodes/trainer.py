"""A trainer whose deterministic agents stop at gates, so that a test can kill processes in mid-episode."""

import asyncio
import json
import sys
from pathlib import Path

from rollq import Client, Sampling
from tests.support.agents import stream_of, through_sdk, user
from tests.support.waiting import until

TASKS, GROUP, TURNS = 4, 2, 5


async def main(url, queue, gateway, folder):
    def note(name, value):
        with (folder / name).open("a") as file:
            print(json.dumps(value), file=file)

    async def solve(episode, task):
        messages, chat = [user(f"task {task}")], through_sdk(episode.base_url)
        for turn in range(TURNS):
            await until((folder / f"gate{turn}").exists, 200)
            messages += [await chat(messages), user("more")]
            note("replies", [episode.id, turn, messages[-2]["content"], episode.base_url])
        return task

    async with Client(url, queue) as client:
        options = {"group_size": GROUP, "batch_size": TASKS, "sampling": Sampling(max_tokens=30), "timeout": 200}
        stream = stream_of(client, range(TASKS), solve, gateway=gateway, **options)
        if (saved := folder / "state").exists():
            stream.load_state_dict(json.loads(saved.read_text()))
        else:
            note("state", stream.state_dict())
        async for groups in stream:
            for episode in (episode for group in groups for episode in group):
                texts = [[turn.rollouts[0].text for turn in branch.turns] for branch in episode.branches]
                note("episodes", [episode.id, episode.reward, texts])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:4], Path(sys.argv[4])))
