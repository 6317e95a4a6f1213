import asyncio
import shutil
import signal

import psutil
import pytest

from tests.support.waiting import until, until_status

pytestmark = pytest.mark.slow

RUN = ("run", "prompts.jsonl", "-o", "out.jsonl", "--max-tokens", 4)
WORKER = ["-m", "rollq_worker"]
ALONE = {"ROLLQ_REDIS": ""}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ids(rows):
    return sorted(int(row["id"]) for row in rows)


@pytest.mark.parametrize("has_redis_server", [True, False])
async def test_one_command_starts_all_that_it_needs(rollq, tmp_path, has_redis_server):
    (tmp_path / "rm").symlink_to(shutil.which("rm"))
    rollq.prompts(20)
    path = {} if has_redis_server else {"PATH": str(tmp_path)}
    outcome = await rollq(*RUN, "--engine", "sim", "--n", 8, "--max-tokens", 2000, **ALONE, **path)
    assert outcome.err.splitlines()[-1] == "out.jsonl: 20 done"
    assert "append-only" not in outcome.err
    assert ids(rollq.rows()) == list(range(20))
    for row in rollq.rows():
        assert (bytes(row["prompt_ids"]).decode(), row["meta"]) == (f"question {row['id']}", {"gold": int(row["id"])})
        assert [(len(r["token_ids"]), len(r["logprobs"])) for r in row["rollouts"]] == [(2000, 2000)] * 8


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_a_signal_leaves_no_process_and_the_same_command_goes_on(rollq, number):
    rollq.prompts(200)
    process = await rollq.start(*RUN, "--engine", "sim", ROLLQ_SIM_STEP_MS="50", ROLLQ_SLOTS="4", **ALONE)
    await until(rollq.rows)
    family = psutil.Process(process.pid).children(recursive=True)
    assert "redis-server" in {child.name() for child in family}
    process.send_signal(number)
    assert (await rollq.finish(process)).status in (128 + number, -signal.SIGKILL)
    await until(lambda: not any(map(is_alive, family)))
    before = rollq.rows()
    summary = (await rollq(*RUN, "--engine", "sim", "--json", **ALONE)).json
    assert (summary["earlier"], summary["tokens"]) == (len(before), 4 * (200 - len(before)))
    assert rollq.rows()[: len(before)] == before
    assert ids(rollq.rows()) == list(range(200))


async def test_a_worker_that_exits_gives_its_reason(rollq, tmp_path):
    rollq.prompts(1)
    outcome = await rollq(*RUN, "--engine", "sim", "--", "--bogus", status=2, TMPDIR=str(tmp_path), **ALONE)
    assert "takes no engine flags, but got --bogus" in outcome.err


async def test_a_worker_that_dies_on_a_fleet_says_how_to_end_the_jobs(rollq, client, tmp_path):
    rollq.prompts(1)
    process = await rollq.start(*RUN, "--engine", "sim", TMPDIR=str(tmp_path), ROLLQ_SIM_STEP_MS="60000")
    (tag,) = (await until_status(client, lambda status: status.tags)).tags
    (worker,) = (one for one in psutil.Process(process.pid).children(True) if one.cmdline()[1:3] == WORKER)
    worker.kill()
    outcome = await rollq.finish(process)
    assert outcome.status == 2 and f"`rollq cancel --tag {tag}` ends them" in outcome.err


async def test_bad_rows_and_failed_jobs_are_counted_and_a_mended_row_is_added(rollq, fleet, tmp_path):
    await fleet.start()
    lines = ['{"id": "a", "prompt": "x"}', "{oops", '{"id": "a", "prompt": "y"}', '{"id": "b", "prompt": [999999]}']
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    err = (await rollq(*RUN, status=1)).err
    assert "skipped line 2: it is not JSON" in err
    assert "skipped line 3: the id 'a' is already used by line 1" in err
    assert "1 done, 1 failed, 2 bad rows skipped" in err
    assert "such as id b" in err
    (tmp_path / "prompts.jsonl").write_text("\n".join([lines[0], '{"id": "c", "prompt": "z"}', lines[3]]))
    assert "2 done, 1 failed (1 from before)" in (await rollq(*RUN, status=1)).err

    before = rollq.rows()
    assert "max_tokens was 4, now 5" in (await rollq(*RUN, "--max-tokens", 5, status=2)).err
    assert "chat was false, now true" in (await rollq(*RUN, "--chat", status=2)).err
    assert rollq.rows() == before
    await rollq(*RUN, "--chat", "--overwrite", status=1)
    assert list(b"user: x\nassistant: ") in [row["prompt_ids"] for row in rollq.rows()]


async def test_an_interrupted_run_takes_up_the_jobs_that_it_left(rollq, client, fleet):
    rollq.prompts(10)
    process = await rollq.start(*RUN)
    assert b"no live worker" in await process.stderr.readline()
    process.send_signal(signal.SIGINT)
    (tag,) = (await client.status()).tags
    assert f"rollq cancel --tag {tag}" in (await rollq.finish(process)).err
    await client.cancel([f"{tag}:0"])
    await client.purge([f"{tag}:0"])
    await client.cancel([f"{tag}:1"])
    await fleet.start()
    await until_status(client, lambda status: status.done == 8)
    await rollq(*RUN)
    assert (ids(rollq.rows()), (await client.status()).tokens) == (list(range(10)), 40)


async def test_a_terminal_shows_a_bar_with_the_reason_to_wait(rollq, fleet):
    rollq.prompts(3)
    process = await rollq.start(*RUN, FORCE_COLOR="1", TERM="xterm")
    shown = await asyncio.wait_for(process.stderr.readuntil(b"no live worker"), 60)
    await fleet.start()
    assert "rollouts 0/3 " in shown.decode() and "━" in shown.decode() and "s so far" in shown.decode()
    assert "3 done" in (await rollq.finish(process)).err


async def test_a_pipe_in_and_out(rollq, fleet):
    await fleet.start()
    row = (await rollq("run", "-", "-o", "-", "--sampling", '{"max_tokens": 3}', stdin=b"hello\n")).json
    assert (bytes(row["prompt_ids"]), len(row["rollouts"][0]["text"])) == (b"hello", 3)


async def test_two_files_with_the_same_ids_share_a_queue(rollq, client, fleet):
    texts = ("left", "right")
    tags = [(await rollq("submit", rollq.prompts(5, text=text))).out.strip() for text in texts]
    again = (await rollq("submit", "prompts.jsonl", "--json")).json
    assert again == {"tag": tags[1], "new": 0, "already_there": 5, "bad_rows": 0}
    await fleet.start()
    for tag, text in zip(tags, texts, strict=True):
        await rollq("collect", tag, "-o", f"{text}.jsonl")
        prompts = {row["id"]: bytes(row["prompt_ids"]).decode() for row in rollq.rows(f"{text}.jsonl")}
        assert prompts == {str(id): f"{text} {id}" for id in range(5)}
    assert "other settings: tag" in (await rollq("collect", tags[0], "-o", "right.jsonl", status=2)).err


async def test_more_jobs_than_the_limits_of_the_queue_hold(rollq, client, fleet):
    await client.configure(max_queued=50, result_budget=20_000)
    await fleet.start()
    submitting = await rollq.start("submit", rollq.prompts(600), "--tag", "big", "--max-tokens", 16)
    await until_status(client, lambda status: status.queued == 50 and status.obstacle)
    await rollq("collect", "big", "-o", "out.jsonl")
    assert (await rollq.finish(submitting)).status == 0
    assert ids(rollq.rows()) == list(range(600))
    await client._queue.jobs.sweep(starved=True)
    lost = (await rollq("collect", "big", "-o", "second.jsonl", "--json", status=1)).json["causes"]["lost"]["count"]
    assert lost + len(rollq.rows("second.jsonl")) == 600


async def test_collect_says_that_submit_was_cut_short(rollq, client, fleet, server, queue):
    await client.configure(max_queued=3)
    submitting = await rollq.start("submit", rollq.prompts(5), "--tag", "cut")
    await until_status(client, lambda status: status.queued == 3)
    submitting.kill()
    await submitting.wait()
    # The mark's time to live tells its age.
    assert server.admin.expire(f"rollq:{{{queue}}}:submitting:cut", 1000)
    await fleet.start()
    assert "stopped before the end" in (await rollq("collect", "cut", "-o", "out.jsonl", status=1)).err
    assert ids(rollq.rows()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "absent.jsonl", "-o", "out.jsonl"), "absent.jsonl: No such file"),
        (("run", "prompts.jsonl", "-o", "prompts.jsonl", "--overwrite"), "the output is the input"),
        (("run", "prompts.jsonl", "-o", "out.csv"), "must end in .jsonl or .parquet"),
        (("run", "prompts.jsonl", "-o", "nosuch://bucket/out.jsonl"), "Protocol not known"),
        ((*RUN, "--temperature", 9), "<= 2.0 - at `temperature`"),
        (("collect", "nobody", "-o", "out.jsonl"), "no jobs that were submitted as 'nobody'"),
    ],
)
async def test_a_mistake_is_one_line(rollq, tmp_path, arguments, message):
    rollq.prompts(1)
    (line,) = (await rollq(*arguments, status=2)).err.splitlines()
    assert message in line
    assert not (tmp_path / "out.jsonl").exists()
