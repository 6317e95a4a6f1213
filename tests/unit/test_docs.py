"""The manual's ```python blocks run, and its links and its list of settings are right."""

import re
from pathlib import Path
from typing import get_args

import pytest

from rollq_schemas.queue.keys import NAMES
from rollq_worker.jobs.held_job import State
from rollq_worker.settings import Settings
from tests.support.manuals import PAGES, examples, run_example

ROOT = Path(__file__).parents[2]
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
EXAMPLES = examples()


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_runs(name, client, fleet, monkeypatch):
    await run_example(EXAMPLES[name], client, fleet, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(name, anchor):
        if not (target := page.parent / name if name else page).exists():
            return False
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        return not anchor or anchor in {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_every_worker_setting_and_every_key_is_documented():
    flags = [f"`--{name.replace('_', '-')}`" for name in Settings.__struct_fields__ if name != "engine_args"]
    assert [flag for flag in flags if flag not in (ROOT / "docs" / "worker.md").read_text()] == []
    assert [name for name in NAMES if f"`{name}" not in (ROOT / "docs" / "redis-schema.md").read_text()] == []


def test_the_architecture_is_short_and_names_every_state_of_a_job():
    assert [state for state in get_args(State) if f"`{state}`" not in ARCHITECTURE] == []
    assert len(ARCHITECTURE.split()) <= 2000


def test_the_files_that_the_architecture_names_exist():
    sources = [
        path.as_posix() for folder in ("schemas", "producer", "worker", "tests") for path in (ROOT / folder).rglob("*")
    ]
    named = re.findall(r"`([\w/]+\.(?:py|lua))`", ARCHITECTURE)
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in sources)] == []


def test_no_file_outside_the_queue_folder_spells_a_key_or_runs_a_script():
    """import-linter keeps the key module and the connections private. This finds a key that is spelt by hand."""
    for folder in ("schemas", "producer", "worker"):
        for path in (ROOT / folder).rglob("*.py"):
            found = re.search(r"rollq:\{|\bEVAL|\.lua\b|\._redis\b|\._connection\b", path.read_text())
            assert not found or path.parent.name == "queue", path


def test_no_lua_file_is_over_120_lines():
    lengths = {path.name: len(path.read_text().splitlines()) for path in (ROOT / "schemas").rglob("*.lua")}
    assert lengths and {name: lines for name, lines in lengths.items() if lines > 120} == {}
