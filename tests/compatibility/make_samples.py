"""Adds a release's samples to tests/fixtures/releases: `python -m tests.compatibility.make_samples RELEASE`.

The release's own code writes them, so this environment needs that release's dependencies. A sample that exists stays.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compatibility import redis_dump, writers
from tests.support.releases import ROOT, files_of
from tests.support.servers import RedisServer

SAMPLES = ROOT / "tests" / "fixtures" / "releases"
SOURCES = ("schemas", "producer", "worker")
WRITERS = ["queue", "store", "rollout_stream", "whole_weights", "outputs", "submitted"]
LATER_WRITERS = ["delta_weights", "episodes", "episode_stream"]


def names_of(release):
    """The first release had neither deltas nor episodes."""
    return WRITERS if release == "2005cee" else WRITERS + LATER_WRITERS


def make(release, name, scratch):
    code, folder = scratch / "code", scratch / "work"
    for path, content in files_of(release, *SOURCES).items():
        (code / path).parent.mkdir(parents=True, exist_ok=True)
        (code / path).write_bytes(content)
    folder.mkdir()
    with RedisServer(scratch / "redis", "--appendonly", "yes") as server:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("ROLLQ_")}
        environment |= {"ROLLQ_REDIS": server.url, "PYTHONPATH": os.pathsep.join(str(code / one) for one in SOURCES)}
        subprocess.run([sys.executable, writers.__file__, name, code], cwd=folder, env=environment, check=True)
        (folder / "redis.jsonl").write_text(redis_dump.dump(server.url, folder))
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if scratch.name.encode() in file.read_bytes()] == [], "these name the working folder"
    shutil.copytree(folder, SAMPLES / release / name)


if __name__ == "__main__":
    (release,) = sys.argv[1:]
    for name in names_of(release):
        if not (SAMPLES / release / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                make(release, name, Path(scratch).resolve())
