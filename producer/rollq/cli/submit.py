"""`submit`: the first half of `run`, for a fleet that works while nobody waits."""

import asyncio
import contextlib
import itertools
from typing import Annotated

import typer
from typer import Option

from rollq.bulk.ledger import Entry, Ledger
from rollq.bulk.prompts import JobMaker
from rollq.cli import job_options as job
from rollq.cli import submit_marks
from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Json, Queue, Redis, on_queue
from rollq.cli.intake import MAX_TAG_BYTES, make_tag, read_jobs
from rollq.cli.progress import Progress
from rollq.cli.pump import Sender
from rollq.cli.summary import Summary
from rollq.cli.terminal import counted, note, print_json, say
from rollq.client import Client
from rollq.client.controls import checked_name
from rollq_schemas.queue.scripts import BATCH_JOBS


def submit(
    prompts: job.Prompts,
    redis: Redis = None,
    queue: Queue = "default",
    tag: Annotated[
        str | None, Option("--tag", metavar="TAG", help="Names the jobs. By default from the file and the settings.")
    ] = None,
    prompt_field: job.PromptField = None,
    chat: job.Chat = False,
    n: job.Samples = 1,
    max_tokens: job.MaxTokens = None,
    temperature: job.Temperature = None,
    top_p: job.TopP = None,
    top_k: job.TopK = None,
    seed: job.Seed = None,
    stop: job.Stop = None,
    sampling: job.MoreSampling = "{}",
    experts: job.Experts = None,
    adapter: job.Adapter = None,
    priority: job.Priority = 0,
    as_json: Json = False,
) -> None:
    """Queue a file of prompts, and print their tag.

    `rollq collect TAG` fetches the results. Submitting the same again adds only what is missing.
    """
    if tag is not None and (len(checked_name("--tag", tag).encode()) > MAX_TAG_BYTES or ":" in tag):
        raise ValueError(f"--tag must be at most {MAX_TAG_BYTES} bytes, without a colon")
    flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    template = job.job_template(n, experts, adapter, sampling, **flags, seed=seed, stop=stop)
    summary, counts = Summary(), {"new": 0, "known": 0}
    with contextlib.closing(Ledger()) as ledger:
        digest = read_jobs(prompts, JobMaker(template, prompt_field, chat), ledger, summary)
        name = tag or make_tag(prompts, digest[:12])

        async def send(client: Client) -> None:
            sender, entries = Sender(client._link.connection, name, priority), ledger.unwritten()
            unsent: list[Entry] = []
            await submit_marks.begin(sender.connection, name)
            while page := unsent or list(itertools.islice(entries, BATCH_JOBS)):
                await submit_marks.renew(sender.connection, name)
                outcomes = await sender.send(page)
                unsent = [entry for entry, outcome in zip(page, outcomes, strict=True) if outcome == "full"]
                for entry, outcome in zip(page, outcomes, strict=True):
                    if outcome == "conflict":
                        summary.reject(f"id {entry.id}", f"the tag {name} has another job under it; use a new --tag")
                    elif outcome != "full":
                        counts[outcome] += 1
                if len(unsent) < len(page):
                    progress.advance(len(page) - len(unsent))
                else:
                    why = (await client.status()).obstacle or sender.obstacle
                    progress.waiting(f"{why} (`rollq collect {name}` can start now)")
                    await asyncio.sleep(0.25)
            await submit_marks.end(sender.connection, name)

        with Progress("submitting", ledger.count_unwritten()) as progress:
            on_queue(redis, queue, send, LONG_OUTAGE_SECONDS)
    if as_json:
        print_json({"tag": name, "new": counts["new"], "already_there": counts["known"], "bad_rows": summary.bad_rows})
    else:
        known = f", {counts['known']:,} already there" if counts["known"] else ""
        bad = f", {counted(summary.bad_rows, 'bad row')} skipped" if summary.bad_rows else ""
        note(f"{counted(counts['new'], 'job')} submitted{known}{bad}; for `rollq collect`, the tag is:")
        say(name)
    raise typer.Exit(0 if summary.is_clean else 1)
