"""Memory of `rollq run` as its input grows."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pyarrow.json
import pyarrow.parquet

from benchmarks.harness import IMPORTS, sized


def write_rows(path, count):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    with path.with_suffix(".jsonl").open("w") as file:
        for id in range(count):
            row = {"id": id, "messages": [{"role": "user", "content": f"{id} + 1?"}], "tools": [tool], "gold": id + 1}
            file.write(json.dumps(row) + "\n")
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.json.read_json(path.with_suffix(".jsonl")), path)


async def peaks(source, output):
    """The most resident memory, in MiB, of the command, its worker and its Redis."""
    command = [sys.executable, "-m", "rollq", "run", source, "-o", output, "--engine", "sim", "--max-tokens", "1"]
    variables = os.environ | IMPORTS | {"ROLLQ_SLOTS": "256", "ROLLQ_REDIS": ""}
    process, most = psutil.Popen(command, env=variables, stderr=subprocess.DEVNULL), {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for one in (process, *process.children(recursive=True)):
                name = "worker" if "rollq_worker" in one.cmdline() else "Redis" if "redis" in one.name() else None
                if name := "command" if one is process else name:
                    peak = int(Path(f"/proc/{one.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                    most[name] = max(most.get(name, 0), peak / 1024)
        await asyncio.sleep(0.1)
    assert process.returncode == 0, f"rollq run ended with {process.returncode}"
    return most


async def files():
    """Peak memory of `rollq run` at ten times the rows; the target is flat."""
    for source, output in sized([("in.jsonl", "out.jsonl"), ("in.parquet", "out/")], [("in.parquet", "out/")]):
        found = {}
        for count in sized((100_000, 1_000_000), (10, 100)):
            with tempfile.TemporaryDirectory() as folder:
                write_rows(Path(folder, source), count)
                found[count] = await peaks(f"{folder}/{source}", f"{folder}/{output}")
            yield (
                f"{source} to {output}, {count:,} rows",
                ", ".join(f"{k} {v:.0f} MiB" for k, v in found[count].items()),
            )
        few, many = found.values()
        yield f"{source} to {output}, the command's growth", f"{many['command'] / few['command']:.2f}"
