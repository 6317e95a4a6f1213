import shutil

import pytest

from rollq import Sampling
from rollq_worker.engines.sim import model
from tests.chaos import agent_trainer, long_run
from tests.chaos.driver import ROOT, run
from tests.support.agents import stream_of

pytestmark = pytest.mark.slow

OWNER_CHECK = "return job ~= nil and job.state == 'running' and job.lease == lease"


async def test_a_short_storm_loses_nothing(tmp_path):
    """Ten faults may all miss the rollouts that have stored tokens, and then another storm follows."""
    for seed in (1, 2, 3):
        (folder := tmp_path / str(seed)).mkdir()
        problems, figures = await run(folder, jobs=1000, faults=10, seed=seed)
        assert problems == []
        if figures["continued"]:
            break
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


async def test_a_short_training_run_goes_through_every_kind_of_fault(tmp_path):
    problems, figures = await long_run.run(tmp_path, turns=5000, faults=len(long_run.FAULTS), seed=1, batch_size=4)
    assert problems == []
    assert figures["faults"] == len(long_run.FAULTS) and figures["turns"] >= 5000
    assert figures["deltas_among_the_last_updates"] > 0


@pytest.mark.parametrize("flaw", [None, "a lost turn", "a reward for an error", "other weights", "a lost note"])
async def test_the_audit_of_a_training_run_can_fail(client, fleet, monkeypatch, flaw):
    await fleet.start(sim_experts=agent_trainer.EXPERTS)
    if flaw == "other weights":
        monkeypatch.setattr(agent_trainer, "number_of", lambda *_: model.weights(1))

    async def solve(episode, task):
        async def chat(_, messages):
            if flaw == "a reward for an error" and len(messages) > 6:
                raise ConnectionError
            is_lost = flaw == "a lost turn" and len(messages) == 2 * agent_trainer.turns_of(task) - 1
            return "never recorded" if is_lost else (await episode.chat(messages))["content"]

        agents, episode._base_url = agent_trainer.Agents([], None), str
        agents._through_plain_http = chat
        if flaw == "a lost note":
            episode.reward_turn = lambda _: episode.log()
        return await agents.solve(episode, task)

    groups = await anext(stream_of(client, [1], solve, group_size=1, sampling=Sampling(max_tokens=4, seed=0)))
    assert len(agent_trainer.audit(groups, version=0)) == (flaw is not None)
