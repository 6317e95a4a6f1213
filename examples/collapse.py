"""A run of 50 steps whose reward collapses for two reasons. It leaves an archive to try `rollq report` on.

It needs a worker, and a simulated one will do, because the rewards are drawn by chance and nothing is trained.
"""

import asyncio
import itertools
import random
import sys

from rollq import Client, EpisodeStream, Sampling

STEPS, GROUPS_A_STEP = 50, 6
SANDBOX_BREAKS, GRADER_BREAKS = 20, 35


async def main(archive: str) -> None:
    chance, step = random.Random(0), 0
    tasks = ({"environment": ("code", "math")[number % 2], "number": number} for number in itertools.count())

    async def solve(episode, task):
        messages = [{"role": "user", "content": f"Solve {task['environment']} problem {task['number']}."}]
        messages.append(await episode.chat(messages))
        if task["environment"] == "code":
            await asyncio.sleep(0.02)
            if step >= SANDBOX_BREAKS and task["number"] % 8:
                raise ConnectionError(f"sandbox {task['number']} has no disk space left")
            messages.append({"role": "user", "content": "The tests have run. What is your answer?"})
            await episode.chat(messages)

    async def grade(group):
        if group[0].task["environment"] == "math" and step >= GRADER_BREAKS:
            await asyncio.sleep(0.3)
            return [0] * len(group)
        return [chance.random() < 0.4 + step / 100 for _ in group]

    async with Client() as client:
        options = {
            "group_size": 4,
            "batch_size": GROUPS_A_STEP,
            "max_staleness": 1,
            "sampling": Sampling(max_tokens=16),
        }
        stream = EpisodeStream(
            client, tasks, solve, reward=grade, environment=lambda task: task["environment"], archive=archive, **options
        )
        async for _ in stream:
            if (step := step + 1) == STEPS:
                break
    print(f"Now run: rollq report {archive} -o report.html")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "rollouts"))
