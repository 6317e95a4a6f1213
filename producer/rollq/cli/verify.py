"""`verify`: whether rollouts match transformers, on the user's own model, flags and hardware."""

import asyncio
import logging
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from rollq.cli.connecting import Address, Json
from rollq.cli.progress import Progress
from rollq.cli.terminal import out, plain, print_json, say, table
from rollq.client import Client
from rollq.local.fleet import LocalFleet, local_fleet
from rollq.verification.report import Finding, Limits, limits_for
from rollq_schemas.errors import RollqError
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import counted

_QUEUE = "verify"
_STEP_SECONDS = 1800.0
# A job's progress shows only at its checkpoints, and the checks must catch short rollouts in the middle.
_WORKER_OPTIONS = ("--engine", "vllm", "--checkpoint-interval", "0.1")


def verify(
    model: Annotated[str, Option("--model", metavar="MODEL", help="A folder or a Hub id.")],
    engine_flags: Annotated[list[str] | None, Argument(metavar="[-- VLLM_FLAGS]", help="For the worker.")] = None,
    as_json: Json = False,
) -> None:
    """Check a model's rollouts against transformers: fresh, after each kind of update, and across a requeue.

    It starts a private queue and a worker, and needs host memory for a copy of the model and TMPDIR for two.
    """
    flags = engine_flags or []
    if flags and "--" not in sys.argv:
        raise RollqError(f"unexpected argument {flags[0]!r}: put vLLM's flags after a lone --")
    if "://" in model:
        raise RollqError("transformers cannot read a model from a URL; copy it to a folder, or give a Hub id")
    # The private server's lack of persistence is no risk.
    logging.getLogger("rollq").setLevel(logging.ERROR)
    trusts_code = "--trust-remote-code" in (flag.replace("_", "-") for flag in flags)
    with (
        Progress("checks") as progress,
        tempfile.TemporaryDirectory(prefix="rollq-verify-") as folder,
        local_fleet(None, _QUEUE, [*_WORKER_OPTIONS, "--model", model, "--", *flags]) as local,
    ):
        options = (local, Path(folder), progress, trusts_code)
        worker, limits, findings = Address(local.url, _QUEUE).on_client(lambda client: _verify(client, *options))
        log = local.keep_log() if any(finding.problem for finding in findings) else None
    if as_json:
        report = {"passed": log is None, "limits": limits._asdict(), "no_experts": worker.no_experts, "log": log}
        print_json(report | {"checks": findings})
    else:
        _print(worker, limits, findings, log)
    raise typer.Exit(0 if log is None else 1)


async def _verify(
    client: Client, local: LocalFleet, folder: Path, progress: Progress, trusts_code: bool
) -> tuple[WorkerStatus, Limits, list[Finding]]:
    async def wait_for(task: asyncio.Task[Any]) -> None:
        """The wait also ends if the engine dies, because the worker would go on repairing it for a long time."""
        try:
            while not (await asyncio.wait([task], timeout=0.5))[0]:
                local.check()
                progress.waiting(None)
                if any(worker.state == "restarting" for worker in (await client.status()).workers):
                    findings.append(Finding(check="engine", problem="it had to be restarted, which ended the checks"))
                    return
            task.result()
        finally:
            task.cancel()

    async def check() -> None:
        from rollq.verification.checks import Checks
        from rollq.verification.reference import load_reference

        (source,) = worker.sources
        model, prompts = await asyncio.to_thread(load_reference, source, dtype, trust_remote_code=trusts_code)
        async for finding in Checks(client, model, source, prompts, folder, limits, _STEP_SECONDS).run():
            findings.append(finding)
            progress.advance(failed=bool(finding.problem))

    findings: list[Finding] = []
    await wait_for(joining := asyncio.create_task(client.wait_for_workers(timeout=2 * _STEP_SECONDS)))
    worker = (await joining)[0]
    dtype, quantisation, cache = (worker.traits[flag] for flag in ("--dtype", "--quantization", "--kv-cache-dtype"))
    limits = limits_for(dtype, quantisation if quantisation != "none" else cache if "fp" in cache else None)
    await wait_for(asyncio.create_task(check()))
    return worker, limits, findings


def _print(worker: WorkerStatus, limits: Limits, findings: list[Finding], log: str | None) -> None:
    headers = ("CHECK", "TOKENS", "MEAN GAP", "LARGEST", "WRONG WEIGHTS", "EXPERTS", "")
    out.print(table(headers, map(_row, findings), numbers=headers[1:6]))
    out.line()
    say(f"Normal for {limits.precision}: a mean gap {limits.normal}. The limit is {limits.gap:g}.")
    if worker.no_experts:
        say(f"No experts were compared: {worker.no_experts}.")
    elif all(finding.equal_experts is None for finding in findings):
        say("No experts were compared: transformers does not show which ones this model chooses.", "yellow")
    else:
        say(f"At least {limits.experts:.1%} of the experts must be equal.")
    for finding in findings:
        if finding.problem or finding.skipped:
            say(f"{finding.check}: {finding.problem or finding.skipped}", "red" if finding.problem else "dim")
    failed = sum(bool(finding.problem) for finding in findings)
    verdict = f"{counted(failed, 'check')} failed. The worker's log is {log}" if failed else "Passed."
    say(verdict, "bold red" if failed else "bold green")


def _row(finding: Finding) -> tuple[object, ...]:
    gaps = (finding.mean_gap, finding.largest_gap, finding.gap_to_other_weights)
    verdict = ("FAILED", "red") if finding.problem else ("skipped", "dim") if finding.skipped else ("ok", "green")
    return (
        finding.check,
        finding.tokens or None,
        *(None if gap is None else f"{gap:.2g}" for gap in gaps),
        None if finding.equal_experts is None else f"{finding.equal_experts:.1%}",
        plain(*verdict),
    )
