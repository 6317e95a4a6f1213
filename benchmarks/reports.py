"""`rollq report` on a large archive, beside DuckDB's summary of the same columns."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import sized
from tests.support.archives import rollout, write_archive

GROUP_SIZE, WORDS = 8, 300
DUCKDB = """
import duckdb, sys
duckdb.execute("SET enable_progress_bar = false").execute(
    "SELECT step, environment, avg(reward), avg(tokens), arg_max(text, reward), arg_min(text, reward), max(prompt) "
    "FROM read_parquet(?) GROUP BY ALL", [sys.argv[1] + "/**/*.parquet"]
).fetchall()
"""


def _steps(count, size):
    """Words follow Zipf's law, so the texts compress about as well as prose. Every tenth group is dropped."""
    chance, letters = np.random.default_rng(0), list("etaoinshrdlucmfw")
    words = np.array(["".join(chance.choice(letters, chance.integers(2, 10))) for _ in range(20_000)])
    texts = [" ".join(words[chance.zipf(1.2, WORDS) % len(words)]) for _ in range(5003)]
    for step in range(1, count + 1):
        samples = []
        for index, reward in enumerate(chance.random(size)):
            group, fields = index // GROUP_SIZE, {"text": f"{step} {index} {texts[(step * size + index) % len(texts)]}"}
            fields |= {
                "environment": f"environment {group % 3}",
                "prompt": texts[step % len(texts)][group % 99 :][:300],
            }
            fields |= {"dropped": "filtered"} if group % 10 == 9 else {}
            samples.append(rollout(f"stream-{step}-{group}", index % GROUP_SIZE, reward, **fields))
        yield step, samples


def _measured(*arguments):
    """Seconds and the peak of memory in MB. A small process starts the program, which inherits its peak."""
    began, script = time.monotonic(), "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    script += "; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    done = subprocess.run([sys.executable, "-c", script, sys.executable, *arguments], capture_output=True, check=True)
    return time.monotonic() - began, int(done.stdout.split()[-1]) / 1000


async def report():
    """The time, the memory and the size of a report, for rollouts of about 2,000 characters."""
    for count, size in sized([(100, 1000), (1000, 1000), (10_000, 100)], [(2, 80)]):
        with tempfile.TemporaryDirectory() as folder:
            await write_archive(archive := f"{folder}/archive", _steps(count, size))
            seconds, peak = _measured("-m", "rollq", "report", archive, "-o", page := Path(folder, "report.html"))
            peers_seconds, peers_peak = _measured("-c", DUCKDB, archive)
            figures = f"{seconds:.1f} s, {peak:.0f} MB of memory, a file of {os.path.getsize(page) / 1e6:.1f} MB"
            peers = f"{seconds / peers_seconds:.1f} times DuckDB's time, and {peak / peers_peak:.2f} times its memory"
            yield f"{count * size:,} rollouts in {count:,} steps", f"{figures}; {peers}"
