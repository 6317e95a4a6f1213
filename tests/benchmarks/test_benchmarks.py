"""Every benchmark still runs. At the tiny size its figures mean nothing, so none is compared with a target."""

import asyncio
import re
import sys

import pytest

from benchmarks import __main__ as runner
from benchmarks import peers
from benchmarks.harness import ROOT, bench, interval
from benchmarks.queue_speed import prompts
from tests.support.waiting import until

CASES = [
    pytest.param(name, marks=[pytest.mark.vllm, pytest.mark.timeout(600)] if module in runner.WITH_VLLM else [])
    for module, names in runner.BENCHMARKS.items()
    for name in names
]


@pytest.mark.extra_models
@pytest.mark.parametrize("name", CASES)
async def test_a_benchmark_reports_its_figures(name, fleet, monkeypatch):
    monkeypatch.chdir(ROOT)
    run = fleet.run([sys.executable, "-m", "benchmarks", name], {"BENCH_TINY": "1"})
    assert await run.exit_status(600) == 0, run.log
    figures = re.findall(r"^  \S.*: (.*\d.*)$", run.log, re.M)
    assert figures and not re.search(r"\b(nan|inf)\b", " ".join(figures)), run.log
    assert re.search(rf"^{name} took \d+ s$", run.log, re.M), run.log


def test_a_failure_is_named_and_does_not_stop_the_others(monkeypatch, capsys):
    monkeypatch.setattr(runner, "run_apart", lambda name: int(name == "codec"))
    with pytest.raises(SystemExit, match=r"failed: codec$"):
        runner.main(["codec", "latency"])
    assert re.search(r"codec FAILED after \d+ s\nlatency took \d+ s", capsys.readouterr().out)


def test_the_interval_is_students_on_the_logarithms():
    # With the tabulated quantile, 2.571, the interval is 0.9252 to 1.0795.
    ratios = [0.9, 0.95, 1.0, 1.0, 1.05, 1.11]
    assert interval(ratios) == "0.999 (95% confidence interval 0.925 to 1.080, 6 paired rounds)"


async def test_saq_loses_no_job_that_waits_as_its_worker_starts():
    async with bench() as b:
        queue = peers.saq_queue(b.server.url)
        reading = asyncio.create_task(peers.through_saq(queue, prompts(64)))
        await until(lambda: b.server.admin.llen(queue.namespace("queued")) == 64)
        b.peer("saq", 64)
        await asyncio.wait_for(reading, 60)
        await queue.disconnect()
