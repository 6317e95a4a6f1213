import shutil

import pytest

from tests.chaos.driver import ROOT, run

pytestmark = pytest.mark.slow

OWNER_CHECK = "return job ~= nil and job.state == 'running' and job.lease == lease"


async def test_a_short_storm_loses_nothing(tmp_path):
    problems, figures = await run(tmp_path, jobs=1000, faults=10, seed=1)
    assert problems == []
    assert figures["continued"] > 0


@pytest.mark.extra_models
async def test_the_audit_fails_without_the_owner_check(tmp_path):
    package = shutil.copytree(ROOT / "schemas" / "rollq_schemas", tmp_path / "mutant" / "rollq_schemas")
    library = package / "queue" / "lua" / "lib" / "jobs.lua"
    assert OWNER_CHECK in library.read_text()
    library.write_text(library.read_text().replace(OWNER_CHECK, "return job ~= nil"))
    environment = {"PYTHONPATH": str(package.parent)}
    problems, _ = await run(tmp_path, jobs=4000, faults=10, seed=1, kinds=["long_sigstop"], environment=environment)
    assert any("ended 2 times" in problem for problem in problems)
