"""A program that follows a released manual keeps working. tests/vllm/test_manual.py runs those manuals' fragments."""

import itertools
import re
import shlex

import pytest
import typer

from rollq.cli.app import app
from rollq_worker.settings import load_settings
from tests.support.manuals import blocks, examples, of_all_releases, run_example
from tests.support.releases import RELEASES

EXAMPLES = of_all_releases(examples)


@pytest.mark.parametrize("release", RELEASES)
def test_the_manual_of_a_release_is_at_hand(release):
    assert len(examples(release)) > 5, f"these tests need a clone with its history, which has the commit {release}"


@pytest.mark.parametrize("name", EXAMPLES, ids="-".join)
async def test_a_released_example_runs(name, client, fleet, monkeypatch):
    await run_example(EXAMPLES[name], client, fleet, monkeypatch)


def commands_in(script):
    """The arguments of each `rollq` command, up to where the shell takes over."""
    for line in script.replace("\\\n", " ").splitlines():
        if found := re.match(r"(?:[^#]*[ (])?rollq ([a-z].*)", line):
            words = shlex.shlex(found[1], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(itertools.takewhile(lambda word: word not in (">", "&", "&&", "|", ";", ")"), words))


def parse(arguments):
    """Check a command line as `rollq` would, and run nothing."""
    if arguments[0] == "worker":
        return load_settings(arguments[1:], {})
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command.make_context("rollq", arguments)


@pytest.mark.parametrize("release", RELEASES)
def test_the_commands_of_a_released_manual_still_parse(release):
    scripts = itertools.chain.from_iterable(blocks("sh", release).values())
    commands = sorted({tuple(arguments) for script in scripts for arguments in commands_in(script)})
    assert {"worker", "gateway", "run", "submit", "collect"} <= {arguments[0] for arguments in commands}
    for arguments in commands:
        parse(list(arguments))
        with pytest.raises(Exception, match="--no-such-flag"):
            parse([arguments[0], "--no-such-flag", *arguments[1:]])
