"""The code blocks of the present manual and of the released ones, and running them."""

import ast
import asyncio
import re

from tests.support.releases import RELEASES, ROOT, files_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks" / "README.md"])


def blocks(language, release=None):
    """Each page's blocks in that language, by the page's name. Without a release, they are the present manual's."""
    if release is None:
        pages = {str(page.relative_to(ROOT)).removeprefix("docs/"): page.read_text() for page in PAGES}
    else:
        files = files_of(release, "README.md", "docs/*.md")
        pages = {path.removeprefix("docs/"): content.decode() for path, content in files.items()}
    found = {name: re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S) for name, text in pages.items()}
    return {name: codes for name, codes in found.items() if codes}


def examples(release=None):
    """The programs that run as they stand."""
    pages = blocks("python", release).items()
    return {f"{page}:{number}": code for page, codes in pages for number, code in enumerate(codes, 1)}


def of_all_releases(find):
    """What `find(release)` gives, by release and name. Of sources that differ only in comments, the newest stays."""
    distinct = {}
    for release in RELEASES:
        for name, source in find(release).items():
            distinct.setdefault(ast.dump(ast.parse(source)), ((release, name), source))
    return dict(distinct.values())


async def run_block(source, names):
    """A block may await at its top level. It may also block, so it starts on a thread, and this loop goes on."""
    code = compile(source, "manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if (pending := await asyncio.to_thread(eval, code, names)) is not None:
        await pending


async def run_script(source):
    """Run a block as a script, in which nothing may await at the top level. Returns its variables."""
    await asyncio.to_thread(exec, compile(source, "manual", "exec"), names := {"__name__": "__main__"})
    return names


def connect(fleet, monkeypatch):
    """Lead `Client()` and the `rollq` command to the test's own queue."""
    monkeypatch.setenv("ROLLQ_REDIS", fleet.url)
    monkeypatch.setenv("ROLLQ_QUEUE", fleet.queue)


async def run_example(source, client, fleet, monkeypatch, run=None):
    """Run a program beside a simulated worker, in a folder with what the manual has told its reader to make."""
    connect(fleet, monkeypatch)
    monkeypatch.chdir(fleet.folder)
    (fleet.folder / "checkpoints" / "1").mkdir(parents=True)
    for _ in range(2 if ".pin(" in source else 1):
        await fleet.start()
    await asyncio.wait_for(run(source) if run else run_block(source, {"__name__": "example"}), 60)
    # Many examples only print their results, so they would not notice a failure.
    assert await client.jobs(state="failed") == []
