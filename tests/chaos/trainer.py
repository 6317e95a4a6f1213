"""The trainer of a chaos run. It may be killed at any moment, and starts again from its own files."""

import asyncio
import contextlib
import hashlib
import json
import random
import sys
from functools import partial
from pathlib import Path

from rollq import Client, Job, Sampling, WaitTimeout
from tests.support.audit import audit, own_folder

EXPERTS = 8
GROUP = "trainer"
_AHEAD = 600


def job(index):
    """Mostly short, with a tail long enough to be checkpointed, interrupted and handed over."""
    choose = random.Random(index)
    length = choose.randrange(300, 1500) if choose.random() < 0.08 else choose.randrange(1, 60)
    sampling = Sampling(max_tokens=length, seed=index, presence_penalty=choose.choice([0, 0, 0, 1]))
    # The index is split in two, because a long run has more jobs than the vocabulary has ids.
    prompt = list(divmod(index, 1000)) * 2
    if choose.random() < 0.01:
        prompt = [index % 3] * 9996 + prompt
    return Job(
        id=str(index),
        prompt=prompt,
        sampling=sampling,
        n=choose.choice([1, 1, 2]),
        experts=choose.choice([None, False]),
        tag=choose.choice("ab"),
        session=choose.choice([None, None, f"s{index // 8}"]),
    )


def read_lines(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def verdict(result, folder):
    wanted, problem = job(int(result.id)), None
    try:
        assert result.status == "done", result.error
        assert [len(r.token_ids) for r in result.rollouts] == [wanted.sampling.max_tokens] * wanted.n
        audit(result, wanted.sampling.seed, EXPERTS if wanted.experts is None else None, partial(own_folder, folder))
    except AssertionError as error:
        problem = str(error) or "wrong length"
    content = repr([(result.worker, result.attempts), *((r.token_ids.tobytes(), r.versions) for r in result.rollouts)])
    return {
        "id": result.id,
        "digest": hashlib.sha256(content.encode()).hexdigest()[:12],
        "problem": problem,
        "continued": sum(r.continued for r in result.rollouts),
        "restarted": sum(r.restarted for r in result.rollouts),
        "mixed": sum(len(r.versions) > 1 for r in result.rollouts),
    }


async def main(url, folder):
    journal, released = folder / "deliveries.jsonl", folder / "released"
    seen = {line["id"] for line in read_lines(journal)}

    async def feed(client):
        # From the start every time, since submitting is safe to repeat.
        position = 0
        while True:
            end = min(int(released.read_text()), len(seen) + _AHEAD)
            await client.submit([job(index) for index in range(position, end) if str(index) not in seen], timeout=None)
            position = max(position, end)
            await asyncio.sleep(0.05)

    async def read(client):
        with journal.open("a", buffering=1) as output:
            output.write("\n")
            while True:
                unacknowledged = []
                with contextlib.suppress(WaitTimeout):
                    async for result in client.consume(GROUP, timeout=0.5):
                        output.write(json.dumps(verdict(result, folder)) + "\n")
                        seen.add(result.id)
                        unacknowledged.append(result.id)
                        if len(unacknowledged) == 50:
                            await client.ack(GROUP, unacknowledged)
                            unacknowledged = []
                await client.ack(GROUP, unacknowledged)

    async with Client(url, "chaos") as client:
        await asyncio.gather(feed(client), read(client))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
