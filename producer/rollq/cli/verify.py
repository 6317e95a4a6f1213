"""`verify`: whether rollouts match transformers, on the user's own model, flags and hardware."""

import asyncio
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rollq.cli.command import Address, Line, Report, plain, table
from rollq.cli.progress import show_progress
from rollq.client import Client
from rollq.local.fleet import local_fleet
from rollq.verification import Finding, Limits, limits_for
from rollq_schemas.errors import RollqError
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import counted

# This is enough to save or load a large model, which is the longest step.
_STEP_SECONDS = 1800.0
# A job's progress shows only at its checkpoints, and the checks must catch short rollouts in the middle.
_WORKER_OPTIONS = ("--engine", "vllm", "--checkpoint-interval", "0.1")


def verify(
    model: Annotated[str, Option("--model", metavar="MODEL", help="A folder or a Hub id.")],
    engine_flags: Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="For the worker.")] = None,
) -> Report:
    """Check a model's rollouts against transformers: fresh, after each kind of update, and across a requeue.

    It starts a private queue and a worker, and needs host memory for two copies of the model and TMPDIR for four.
    """
    if (flags := engine_flags or []) and "--" not in sys.argv:
        raise RollqError(f"unexpected argument {flags[0]!r}: put vLLM's flags after a lone --")
    if "://" in model:
        raise RollqError("transformers cannot read a model from a URL; copy it to a folder, or give a Hub id")
    # The private server's lack of persistence is no risk.
    logging.getLogger("rollq").setLevel(logging.ERROR)
    trusts_code = "--trust-remote-code" in (flag.replace("_", "-") for flag in flags)
    findings: list[Finding] = []

    async def check(client: Client, worker: WorkerStatus) -> None:
        from rollq.verification.checks import Checks
        from rollq.verification.reference import load_reference

        reference, prompts = await asyncio.to_thread(load_reference, worker, trust_remote_code=trusts_code)
        checks = Checks(client, worker, reference, worker.sources[0], prompts, Path(folder), _STEP_SECONDS)
        async for finding in checks.run():
            findings.append(finding)
            progress.advance(failed=bool(finding.problem))

    async def supervise(client: Client) -> WorkerStatus:
        async def wait_for(task: asyncio.Task[Any]) -> None:
            """The wait also ends if the engine dies, because the worker would go on repairing it for a long time."""
            try:
                while not (await asyncio.wait([task], timeout=0.5))[0]:
                    local.check()
                    progress.waiting(None)
                    if joining.done() and any(one.state == "restarting" for one in (await client.status()).workers):
                        findings.append(Finding(check="engine", problem="it had to be restarted, so the checks ended"))
                        return
                task.result()
            finally:
                task.cancel()

        await wait_for(joining := asyncio.create_task(client.wait_for_workers(timeout=2 * _STEP_SECONDS)))
        await wait_for(asyncio.create_task(check(client, worker := joining.result()[0])))
        return worker

    with (
        show_progress("checks") as progress,
        tempfile.TemporaryDirectory(prefix="rollq-verify-") as folder,
        local_fleet(None, "verify", [*_WORKER_OPTIONS, "--model", model, "--", *flags]) as local,
    ):
        worker = Address(local.url, "verify").on_client(supervise)
        log = local.keep_log() if any(finding.problem for finding in findings) else None
    limits = limits_for(worker)
    data = {"passed": log is None, "limits": limits, "no_experts": worker.no_experts, "log": log, "checks": findings}
    return Report(data, _lines(worker, limits, findings, log), failed=log is not None)


def _lines(worker: WorkerStatus, limits: Limits, findings: list[Finding], log: str | None) -> Iterator[Line]:
    headers = ("CHECK", "TOKENS", "MEAN GAP", "LARGEST", "WRONG WEIGHTS", "EXPERTS", "")
    yield from (table(headers, map(_row, findings), numbers=headers[1:6]), "")
    yield f"Normal for {limits.precision}: a mean gap {limits.normal}. The limit is {limits.gap:g}."
    if worker.no_experts:
        yield f"No experts were compared: {worker.no_experts}."
    elif all(finding.equal_experts is None for finding in findings):
        yield plain("No experts were compared: transformers does not show which ones this model chooses.", "yellow")
    else:
        yield f"At least {limits.experts:.1%} of the experts must be equal."
    for finding in findings:
        if finding.problem or finding.skipped:
            yield plain(f"{finding.check}: {finding.problem or finding.skipped}", "red" if finding.problem else "dim")
    failed = counted(sum(bool(finding.problem) for finding in findings), "check")
    yield plain(f"{failed} failed. The worker's log is {log}", "bold red") if log else plain("Passed.", "bold green")


def _row(finding: Finding) -> tuple[object, ...]:
    gaps = (finding.mean_gap, finding.largest_gap, finding.gap_to_other_weights)
    experts = None if finding.equal_experts is None else f"{finding.equal_experts:.1%}"
    verdict = ("FAILED", "red") if finding.problem else ("skipped", "dim") if finding.skipped else ("ok", "green")
    shown = (None if gap is None else f"{gap:.2g}" for gap in gaps)
    return finding.check, finding.tokens or None, *shown, experts, plain(*verdict)
