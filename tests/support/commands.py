import asyncio
import json
import os
import signal
import sys
from typing import NamedTuple

import pytest


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Command:
    """`rollq` as a process in the test's folder, on the test's queue."""

    def __init__(self, folder, environment):
        self.folder, self.environment, self.processes = folder, environment, []

    async def start(self, *arguments, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        command = (sys.executable, "-m", "rollq", *map(str, arguments))
        env = os.environ | self.environment | environment
        self.processes.append(await asyncio.create_subprocess_exec(*command, cwd=self.folder, env=env, **pipes))
        return self.processes[-1]

    async def finish(self, process, stdin=b""):
        out, err = await asyncio.wait_for(process.communicate(stdin), 60)
        assert b"Traceback" not in err, err.decode()
        return Outcome(process.returncode, out.decode(), err.decode())

    async def __call__(self, *arguments, status=0, stdin=b"", **environment):
        outcome = await self.finish(await self.start(*arguments, **environment), stdin)
        assert outcome.status == status, outcome
        return outcome

    def prompts(self, count, name="prompts.jsonl", text="question"):
        lines = (json.dumps({"id": index, "prompt": f"{text} {index}", "gold": index}) for index in range(count))
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return name

    def rows(self, name="out.jsonl"):
        path = self.folder / name
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]


@pytest.fixture
async def rollq(tmp_path, server, queue):
    command = Command(tmp_path, {"ROLLQ_REDIS": server.url, "ROLLQ_QUEUE": queue, "COLUMNS": "80"})
    yield command
    for process in command.processes:
        if process.returncode is None:
            process.send_signal(signal.SIGTERM)
            await process.communicate()
