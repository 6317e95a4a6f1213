"""`submit`: the first half of `run`, for a fleet that works while nobody waits."""

import contextlib
from collections import Counter
from typing import Annotated

import typer
from typer import Argument, Option

from rollq.bulk.intake import MAX_TAG_BYTES, job_template, make_tag, read_jobs
from rollq.bulk.ledger import Ledger
from rollq.bulk.paths import Location
from rollq.bulk.prompts import JobMaker
from rollq.bulk.reading import open_input
from rollq.bulk.submission import claim_tag, submit_all, tag_suffix
from rollq.bulk.summary import Summary
from rollq.bulk.weights import name_served
from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Address, Json
from rollq.cli.job_options import PROMPTS_HELP, JobOptions
from rollq.cli.progress import Progress
from rollq.cli.terminal import note, print_json, say
from rollq.client.controls import checked_name
from rollq_schemas.queue import Queue
from rollq_schemas.text import counted

Tag = Annotated[
    str | None,
    Option("--tag", metavar="TAG", help="Names the jobs. By default from the file, the settings and the weights."),
]


def submit(
    prompts: Annotated[list[str], Argument(metavar="PROMPTS...", help=PROMPTS_HELP)],
    at: Address,
    *,
    tag: Tag = None,
    options: JobOptions,
    as_json: Json = False,
) -> None:
    """Queue files of prompts, and print their tag.

    `rollq collect TAG` fetches the results. Submitting the same again adds only what is missing.
    """
    if tag is not None and (len(checked_name("--tag", tag).encode()) > MAX_TAG_BYTES or ":" in tag):
        raise ValueError(f"--tag must be at most {MAX_TAG_BYTES} bytes, without a colon")
    shared = (options.n, options.experts, options.adapter, options.prompt_text, options.priority)
    template = job_template(options.as_sampling(), *shared)
    reading = (options.chat, options.system, options.drop_answer, options.meta_columns or ())
    maker, summary = JobMaker(template, options.prompt_field, *reading), Summary()
    source = open_input(list(map(Location, prompts)), options.prompt_field, options.encoding, format=options.format)

    async def send(queue: Queue) -> Counter[str]:
        control = await queue.control.read()
        # A request may name any adapter as its model.
        weights = name_served(control, control.adapters if maker.has_requests else [options.adapter or ""])
        version = control.weights.version if control.weights else 0
        summary.tag = tag or make_tag(source, tag_suffix(digest, weights, version))
        await claim_tag(queue, summary.tag, ledger, digest, weights, version)
        return await submit_all(queue, ledger, options.priority, summary, progress)

    with contextlib.closing(Ledger()) as ledger:
        with Progress("reading") as progress:
            digest = read_jobs(source, maker, ledger, summary, progress)
        with Progress("submitting", ledger.count_unwritten()) as progress:
            counts = at.on_queue(send, LONG_OUTAGE_SECONDS)
    name = summary.tag
    if as_json:
        print_json({"tag": name, "new": counts["new"], "already_there": counts["known"], "bad_rows": summary.bad_rows})
    else:
        known = f", {counts['known']:,} already there" if counts["known"] else ""
        bad = f", {counted(summary.bad_rows, 'bad row')} skipped" if summary.bad_rows else ""
        note(f"{counted(counts['new'], 'job')} submitted{known}{bad}; for `rollq collect`, the tag is:")
        say(name)
    raise typer.Exit(0 if summary.is_clean else 1)
