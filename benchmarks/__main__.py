"""Run all benchmarks, or those named: `make bench ONLY="throughput latency"`."""

import asyncio
import importlib
import os
import platform
import subprocess
import sys
import time

BENCHMARKS = {
    "caching": ("prefill", "router"),
    "agent_fleet": ("agent_fleet",),
    "ordering": ("tail",),
    "real_engine": ("dense", "moe", "token_route"),
    "updates": ("weights",),
    "large_updates": ("standstill",),
    "publishing": ("publishing",),
    "queue_speed": ("throughput", "latency", "codec", "worker_cpu", "memory"),
    "fleet_use": ("slots", "update", "recovery"),
    "versions": ("broken_worker", "pinned"),
    "long_runs": ("slow_worker", "preemption", "replica", "open_episodes"),
    "scaling": ("backlog", "fleet"),
    "episodes": ("turns", "agents"),
    "streams": ("mix", "grading"),
    "packing": ("packing",),
    "scoring": ("scores",),
    "files": ("files",),
    "reports": ("report",),
    "sizes": ("stall", "peak", "redis_cpu"),
}
WITH_VLLM = ("caching", "real_engine", "updates", "large_updates")
MODULES = {name: module for module, names in BENCHMARKS.items() for name in names}


async def run(name):
    benchmark = getattr(importlib.import_module(f"benchmarks.{MODULES[name]}"), name)
    engine = "real vLLM" if MODULES[name] in WITH_VLLM else "no model"
    print(f"\n{name} [{engine}]: {benchmark.__doc__.splitlines()[0]}", flush=True)
    async for label, figure in benchmark():
        print(f"  {label}: {figure}", flush=True)


def run_apart(name):
    """In a process of its own, a benchmark leaves the next one neither its heap, its environment nor its failure."""
    # After Ctrl-C, `subprocess.call` would kill the process before it has stopped its servers.
    return subprocess.Popen([sys.executable, "-m", "benchmarks", "--here", name]).wait()


def main(names):
    if unknown := set(names) - set(MODULES):
        sys.exit(f"there is no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(MODULES)}")
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{machine}. Median (range).", flush=True)
    failed = []
    for name in names or MODULES:
        began = time.monotonic()
        if status := run_apart(name):
            failed.append(name)
        print(f"{name} {'FAILED after' if status else 'took'} {time.monotonic() - began:.0f} s", flush=True)
    if failed:
        sys.exit(f"\nfailed: {', '.join(failed)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        asyncio.run(run(sys.argv[2]))
    else:
        main(sys.argv[1:])
