"""The manual is short, its Python blocks run, its links lead somewhere, and its references are current."""

import re
from pathlib import Path
from typing import get_args

import pytest

from rollq_worker.jobs.held_job import State
from scripts.reference import pages
from tests.support.archives import rollout, write_archive
from tests.support.manuals import MODEL, PAGES, blocks, examples, run_example, run_script

ROOT = Path(__file__).parents[2]
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
# tests/vllm/test_manual.py runs those that need a real engine.
EXAMPLES = {name: source for name, source in examples().items() if MODEL not in source}


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_runs(name, client, fleet, monkeypatch):
    await write_archive(fleet.folder / "rollouts", [(1, [rollout("group", 0, 1)])])
    await run_example(EXAMPLES[name], client, fleet, monkeypatch, run_script)


def test_the_manual_is_short_and_has_no_fragments_of_python():
    assert sum(len(page.read_text().split()) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]) <= 30_000
    assert blocks("py") == {}


def test_the_references_are_current():
    written = {path.name: path.read_text() for path in pages.FOLDER.iterdir()}
    assert written == pages.pages(), "run `make docs`"


@pytest.mark.parametrize(("names", "page"), [("NAMES", pages.redis_page), ("CAUSES", pages.metrics_page)])
def test_a_name_without_a_meaning_stops_the_references(monkeypatch, names, page):
    monkeypatch.setattr(pages, names, (*getattr(pages, names), "novelty"))
    with pytest.raises(SystemExit, match="novelty"):
        list(page())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def leads_somewhere(name, anchor):
        if not (target := page.parent / name if name else page).exists():
            return False
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        return not anchor or anchor in {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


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
