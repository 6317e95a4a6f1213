import json
import signal
import sys

import openai
import pytest

from tests.episodes.trainer import GROUP, TASKS, TURNS
from tests.support.agents import through_sdk, user
from tests.support.servers import free_port
from tests.support.waiting import until, until_status
from tests.support.workers import BIN

pytestmark = pytest.mark.slow

EPISODES = TASKS * GROUP


async def test_a_worker_the_gateway_and_the_trainer_are_killed_and_no_turn_is_made_twice(client, fleet, tmp_path):
    port = free_port()

    def lines(name):
        # The trainer may be in the middle of its last line.
        return [json.loads(line) for line in (tmp_path / name).read_text().split("\n")[:-1]]

    def start_trainer():
        address = f"http://127.0.0.1:{port}"
        return fleet.run([sys.executable, "-m", "tests.episodes.trainer", fleet.url, fleet.queue, address, tmp_path])

    async def start_gateway():
        process = fleet.run([BIN / "rollq", "gateway", "--redis", fleet.url, "--queue", fleet.queue, "--port", port])
        await until(lambda: "serving" in process.log, 60)
        return process

    async def kill_during(turn, process):
        """Every episode's call is with a worker when the process dies."""
        await until_status(client, lambda status: status.done == turn * EPISODES, timeout=60)
        await until(lambda: len({tuple(line[:2]) for line in lines("replies")}) == turn * EPISODES, 60)
        await client.pause()
        (tmp_path / f"gate{turn}").touch()
        await until_status(client, lambda status: status.queued == EPISODES, timeout=60)
        await client.resume()
        await until_status(client, lambda status: status.running == EPISODES)
        process.signal(signal.SIGKILL)
        await process.exit_status()

    options = {"lease": 2, "sim_step_ms": 50}
    worker, gateway = await fleet.spawn(client, **options), await start_gateway()
    (tmp_path / "replies").touch()
    (tmp_path / "gate0").touch()
    trainer = start_trainer()

    await kill_during(1, worker)
    await fleet.spawn(client, **options)
    await kill_during(2, gateway)
    # The stream waits for the gateway once the SDK has given up.
    await until(lambda: "does not answer; start it" in trainer.log, 60)
    await start_gateway()
    await kill_during(3, trainer)
    zombie = lines("replies")[-1][3]
    trainer = start_trainer()
    await until(lambda: len([line for line in lines("replies") if line[1] == 3]) == EPISODES, 60)
    with pytest.raises(openai.APIStatusError, match="started again"):
        await through_sdk(zombie)([user("I have outlived my trainer")])
    (tmp_path / "gate4").touch()
    assert await trainer.exit_status() == 0, trainer.log

    episodes, heard = lines("episodes"), {}
    assert sorted(reward for _, reward, _ in episodes) == sorted([*range(TASKS)] * GROUP)
    for id, turn, text, _ in lines("replies"):
        heard.setdefault((id, turn), set()).add(text)
    for id, _, (texts,) in episodes:
        assert [heard[id, turn] for turn in range(TURNS)] == [{text} for text in texts]
    status = await client.status()
    assert (status.done, status.tokens) == (EPISODES * TURNS, EPISODES * TURNS * 30)
