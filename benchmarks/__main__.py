"""Run all benchmarks, or those named: `make bench ONLY="throughput latency"`."""

import asyncio
import importlib
import os
import platform
import sys

BENCHMARKS = {
    "real_engine": ("dense", "moe", "token_route"),
    "updates": ("weights",),
    "queue_speed": ("throughput", "latency", "codec", "worker_cpu", "memory"),
    "fleet_use": ("slots", "tail", "update", "recovery"),
    "scaling": ("backlog", "fleet"),
    "episodes": ("turns", "agents"),
    "sizes": ("stall", "peak", "redis_cpu", "records"),
}


async def main(names):
    modules = {name: module for module, listed in BENCHMARKS.items() for name in listed}
    if unknown := set(names) - set(modules):
        sys.exit(f"there is no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(modules)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}. Median (range).")
    for name in names or modules:
        benchmark = getattr(importlib.import_module(f"benchmarks.{modules[name]}"), name)
        engine = "real vLLM" if modules[name] in ("real_engine", "updates") else "no model"
        print(f"\n{name} [{engine}]: {benchmark.__doc__.splitlines()[0]}", flush=True)
        async for label, figure in benchmark():
            print(f"  {label}: {figure}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
