"""The manual's recipes, with the real harnesses on real vLLM. `test_harnesses.py` runs these without a network."""

import asyncio
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from rollq import Client, EpisodeStream, collate
from tests.harnesses.scripted_model import call, make_model, make_tokenizer
from tests.support.models import assert_rows_match
from tests.support.releases import ROOT
from tests.support.servers import free_port
from tests.support.tools import TOOLS
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT
from tests.support.waiting import until
from tests.support.workers import BIN, Fleet

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_harnesses.py, which takes the network away"

COMMAND_RECIPES = (ROOT / "examples" / "harnesses.py").read_text()
VERIFIERS_RECIPE = (ROOT / "examples" / "verifiers_agent.py").read_text()
PARSERS = re.search("`-- (--enable-auto-tool-choice .*?)`", (ROOT / "docs" / "agents.md").read_text(), re.S)[1].split()

TASK, WRONG, RIGHT = "Mend the typo in a.txt.", "teh quick fox", "the quick fox"
# Each of these letters takes three tokens or more.
LONG = "語" * 3000
SIDE_CALL = {"Give a second opinion.": ["It looks fine."]}


def shell_script(tool, argument, end=("All done.",)):
    def shell(command):
        return call(tool, **{argument: command})

    edit = shell("sed -i s/teh/the/ a.txt && echo saved a.txt")
    return {TASK: shell("cat a.txt"), WRONG: edit, "saved a.txt": shell("sh show.sh"), RIGHT: end}


SCRIPTS = {
    "claude_code": SIDE_CALL
    | {
        TASK: call("Read", file_path="a.txt"),
        # Claude Code sends this call back with one more argument, `replace_all`.
        WRONG: call("Edit", file_path="a.txt", old_string="teh", new_string="the"),
        # After a `cd`, it adds a system message to the conversation.
        "has been updated successfully": call("Bash", command="sh show.sh; mkdir docs; cd docs"),
        RIGHT: call(
            "Agent", description="Ask", prompt="Give a second opinion.", model="haiku", run_in_background=False
        ),
        "It looks fine.": ["All done."],
    },
    "codex": shell_script("exec_command", "cmd"),
    "mini_swe_agent": shell_script(
        "bash", "command", call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    ),
    "verifiers": SIDE_CALL | shell_script("bash", "command"),
}
# Claude Code finds a deferred tool, and offers it from then on.
SEARCHING = {TASK: call("ToolSearch", query="select:TaskStop"), "<tool_response>": ["All done."]}
# vLLM spells a tool of one of Codex's namespaces in this way.
NAMESPACED = {TASK: call("goals__get_goal"), "<tool_response>": ["All done."]}
# The model reads the file until its context is full, and then writes the summary that it is asked for.
SUMMARY = {"It was long.": ["All done."]}
COMPACTING = {
    "claude_code": {
        TASK: call("Bash", command="cat a.txt"),
        "REMINDER: Do NOT call any tools.": ["<summary>It was long.</summary>"],
        **SUMMARY,
    },
    "codex": {TASK: call("exec_command", cmd="cat a.txt"), "CHECKPOINT COMPACTION": ["It was long."], **SUMMARY},
}
TOKENIZER = make_tokenizer([*SCRIPTS.values(), SEARCHING, NAMESPACED, *COMPACTING.values()])


class Rig:
    """One vLLM worker, which is given each harness's script in turn."""

    def __init__(self, client, fleet):
        self.client, self.fleet, self.version = client, fleet, 0

    def save(self, script):
        self.model, folder = make_model(TOKENIZER, script), self.fleet.folder / f"v{self.version}"
        self.model.save_pretrained(folder)
        TOKENIZER.save_pretrained(folder)
        return folder

    async def serve(self, script):
        self.version += 1
        await self.client.update_weights(self.version, self.save(script))

    async def episode(self, solve, task, **options):
        stream = EpisodeStream(self.client, [task], solve, group_size=1, batch_size=1, max_staleness=0, **options)
        async with asyncio.timeout(150):
            (((episode,),),) = [groups async for groups in stream]
        return episode


@pytest.fixture(scope="module")
async def rig(shared_server, tmp_path_factory):
    url, folder = shared_server.url, tmp_path_factory.mktemp("harnesses")
    async with Client(url, folder.name) as client, Fleet(url, folder.name, folder) as fleet:
        rig = Rig(client, fleet)
        options = {"engine": "vllm", "model": rig.save(SIDE_CALL), "environment": ENVIRONMENT}
        await fleet.spawn(client, *ENGINE_FLAGS, *PARSERS, **options)
        yield rig


@pytest.fixture
def task(tmp_path):
    (folder := tmp_path / "task").mkdir()
    (folder / "a.txt").write_text(f"{WRONG}\n")
    (folder / "show.sh").write_text("cat a.txt\n")
    return {"folder": str(folder), "prompt": TASK, "check": f"grep -qx '{RIGHT}' a.txt"}


@pytest.fixture
def recipes(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{TOOLS / 'harnesses' / 'bin'}{os.pathsep}{os.environ['PATH']}")

    async def verifiers(episode, task):
        """verifiers needs a newer Python. It installs its harness with uv, which finds the packages in a folder."""
        python, program = TOOLS / "clients" / "bin" / "python", Path(__file__).with_name("verifiers_task.py")
        environment = {"PATH": os.environ["PATH"], "HOME": tmp_path, "UV_PYTHON": python}
        environment |= {"UV_DEFAULT_INDEX": tmp_path.as_uri(), "UV_FIND_LINKS": TOOLS / "harnesses" / "wheels"}
        command = [python, program, VERIFIERS_RECIPE, episode.base_url, json.dumps(task)]
        process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=asyncio.subprocess.PIPE)
        return float((await process.communicate())[0])

    names = {"verifiers": verifiers}
    exec(COMMAND_RECIPES, names)
    return names


def assert_one_exact_row(rig, episode, script):
    """The row holds each reply of the script once, and nothing of a side call is in the loss."""
    replies = ["".join(reply) for cue, reply in script.items() if cue not in SIDE_CALL]
    assert (episode.error, episode.reward) == (None, 1)
    assert [(branch.reason, len(branch.turns)) for branch in episode.branches] == [(None, len(replies))]
    assert [turn.meta["model"] == "policy" for turn in episode.turns].count(False) == len(script) - len(replies)

    batch = collate([[episode]], pad_id=0)
    trained = TOKENIZER.decode(batch.input_ids[batch.loss_mask]).split(TOKENIZER.eos_token)[:-1]
    assert [text.partition("</think>\n\n")[2] for text in trained] == replies
    assert not batch.constrained.any() and (batch.logprobs < -0.5).sum() >= 2 * len(replies)
    assert_rows_match(rig.model, batch)
    return batch


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_harness_edits_a_file_as_one_exact_row(rig, recipes, task, name):
    await rig.serve(SCRIPTS[name])
    batch = assert_one_exact_row(rig, await rig.episode(recipes[name], task), SCRIPTS[name])

    # A model whose logprobs ignored the prompt would pass with any row. This one notices one missing token.
    middle = batch.loss_mask[0].argmax() // 2
    batch.input_ids[0, 1 : middle + 1] = batch.input_ids[0, :middle].copy()
    with pytest.raises(AssertionError, match="logprobs are off"):
        assert_rows_match(rig.model, batch)


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_harness_goes_on_after_its_gateway_is_killed_during_a_call(rig, recipes, task, name):
    client, fleet, port = rig.client, rig.fleet, free_port()
    queue = ["--redis", fleet.url, "--queue", fleet.queue]
    # The agent's third tool pauses the workers, so its fourth call is sure to be under way at the kill.
    (Path(task["folder"]) / "show.sh").write_text(
        f"PYTHONPATH={os.environ['PYTHONPATH']} {BIN / 'rollq'} pause {' '.join(queue)} >/dev/null 2>&1; cat a.txt\n"
    )
    runs = []

    async def solve(episode, task):
        runs.append(episode.id)
        return await recipes[name](episode, task)

    async def start_gateway():
        process = fleet.run([BIN / "rollq", "gateway", *queue, "--port", port])
        await until(lambda: "serving" in process.log, 60)
        return process

    async def fourth_call():
        return running.done() or (runs and len(await client.jobs(session=runs[0])) == 4)

    await rig.serve(SCRIPTS[name])
    gateway = await start_gateway()
    running = asyncio.create_task(rig.episode(solve, task, gateway=f"http://127.0.0.1:{port}"))
    await until(fourth_call, 200)
    assert not running.done()
    gateway.signal(signal.SIGKILL)
    await gateway.exit_status()
    await client.resume()
    gateway = await start_gateway()

    assert_one_exact_row(rig, await running, SCRIPTS[name])
    # The harness tried its call again by itself, so its tools ran only once.
    assert len(runs) == 1
    gateway.stop()


@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_harness_stops_at_the_limit_of_turns_and_its_reward_stands(rig, recipes, task, name):
    await rig.serve(SCRIPTS[name])
    episode = await rig.episode(recipes[name], task, max_turns=2)
    # The second turn has edited the file, but verifiers does not score a run whose harness has failed.
    assert (episode.error, episode.truncated, episode.reward) == (None, "max_turns", name != "verifiers")
    assert [len(branch.turns) for branch in episode.branches] == [2]


@pytest.mark.parametrize("name", ["codex", "mini_swe_agent"])
async def test_a_harness_that_overflows_the_context_is_trained_on_its_failure(rig, recipes, task, name):
    (Path(task["folder"]) / "a.txt").write_text(LONG)
    await rig.serve(SCRIPTS[name])
    episode = await rig.episode(recipes[name], task)
    assert (episode.error, episode.truncated, episode.reward) == (None, "context_length", 0)
    assert len(episode.branches) == 1
    assert_rows_match(rig.model, collate([[episode]], pad_id=0))


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        # Qwen3's template drops earlier reasoning once the user speaks again.
        ("claude_code", ["after turn 1, the chat template", "the agent changed message 1"]),
        ("codex", ["the agent changed the tools", "the agent began a new conversation"]),
    ],
    ids=COMPACTING,
)
async def test_a_summary_begins_a_new_row(rig, recipes, task, name, reasons):
    # Claude Code compacts when a call is refused, and Codex only when it expects that.
    if name == "codex":
        recipes["CONTEXT"] = 24000
    (Path(task["folder"]) / "a.txt").write_text(LONG)
    await rig.serve(COMPACTING[name])
    episode = await rig.episode(recipes[name], task | {"check": "true"})
    assert (episode.error, episode.reward) == (None, 1)
    # One row asks for the summary, and the next goes on from it.
    for branch, reason in zip(episode.branches[1:], reasons, strict=True):
        assert branch.reason.startswith(reason)
    assert TOKENIZER.decode(episode.branches[-1].token_ids[-2:-1]) == "All done."
    assert_rows_match(rig.model, collate([[episode]], pad_id=0))


async def test_claude_code_branches_when_it_loads_a_tool(rig, recipes, task):
    await rig.serve(SEARCHING)
    episode = await rig.episode(recipes["claude_code"], task)
    _, second = episode.branches
    assert second.reason.startswith("the agent changed the tools")
    assert_rows_match(rig.model, collate([[episode]], pad_id=0))


async def test_codex_calls_a_tool_in_a_namespace(rig, recipes, task):
    await rig.serve(NAMESPACED)
    episode = await rig.episode(recipes["codex"], task | {"check": "true"})
    batch = assert_one_exact_row(rig, episode, NAMESPACED)
    assert '{"goal":null' in TOKENIZER.decode(batch.input_ids[0])
