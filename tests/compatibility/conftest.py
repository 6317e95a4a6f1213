"""Released commits, taken from git's history and run in processes of their own."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASES = {"format1": "2005ceed6123f1986a2e2819fe1780eb17e31291"}


class Code:
    """The rollq of one source tree."""

    def __init__(self, folder):
        self.folder = folder
        sources = (str(folder / name) for name in ("schemas", "producer", "worker", "."))
        self.environment = {"PYTHONPATH": os.pathsep.join(sources)}

    async def python(self, *arguments, status=0):
        """The output of a Python process that imports this rollq."""
        command, environment = [sys.executable, *map(str, arguments)], os.environ | self.environment
        run = await asyncio.to_thread(subprocess.run, command, env=environment, capture_output=True, timeout=200)
        assert run.returncode == status, run.stderr.decode()
        return run.stdout

    async def rollq(self, *arguments, status=0):
        return await self.python("-m", "rollq", *arguments, status=status)

    async def run(self, program):
        """The program may await at its top level."""
        runner = (
            "import ast, asyncio, sys\n"
            "pending = eval(compile(sys.argv[1], 'program', 'exec', ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})\n"
            "pending and asyncio.run(pending)"
        )
        return await self.python("-c", runner, program)


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


@pytest.fixture(scope="session", params=RELEASES)
async def release(request, tmp_path_factory):
    commit, code = RELEASES[request.param], Code(tmp_path_factory.mktemp(request.param))
    if git("cat-file", "-e", commit).returncode:
        git("fetch", "origin", commit)
    archive = git("archive", commit)
    assert archive.returncode == 0, f"these tests need a clone with its history, which has the commit {commit}"
    subprocess.run(["tar", "-x", "-C", code.folder], input=archive.stdout, check=True)
    found = await code.run("import rollq, rollq_schemas, rollq_worker; print(rollq, rollq_schemas, rollq_worker)")
    assert found.count(bytes(code.folder)) == 3
    return code


@pytest.fixture
def present():
    return Code(ROOT)


@pytest.fixture(autouse=True)
def own_queue_and_folder(server, queue, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_REDIS", server.url)
    monkeypatch.setenv("ROLLQ_QUEUE", queue)
    monkeypatch.chdir(tmp_path)
