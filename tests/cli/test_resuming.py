"""A file's rows come from the weights that its command means, and an output goes on only where it may."""

import asyncio
import http.server
import json
import threading

import pyarrow.parquet
import pytest
import redis

import rollq as library
from rollq import RollqError, Sampling
from rollq.bulk.tags import tag_suffix
from rollq.bulk.weights import Weights
from rollq.local.fleet import LocalFleet, local_fleet
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.audit import own_folder
from tests.support.waiting import until_status

SHORT = Sampling(max_tokens=2)
QUESTION, ANSWER = {"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}


@pytest.fixture
def run(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLQ_REDIS", fleet.url)
    monkeypatch.setenv("ROLLQ_QUEUE", fleet.queue)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(prompts, output="out.jsonl", sampling=SHORT, **options):
        return asyncio.to_thread(library.run, prompts, f"{tmp_path}/{output}", sampling, **options)

    return run


def rows_in(path):
    if path.suffix != ".jsonl":
        return pyarrow.parquet.read_table(path).to_pylist()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def versions_in(path):
    return [row["rollouts"][0]["versions"][0]["version"] for row in rows_in(path)]


async def has_no_jobs(client):
    return await client.jobs() == []


async def test_a_fleet_never_answers_for_another_model(run, fleet, client, tmp_path):
    await fleet.start()
    with pytest.raises(RollqError, match=r"serves simulated .* has simulated:other.*leave out --model"):
        await run(["a"], model="other", engine="sim")
    assert await has_no_jobs(client) and list(tmp_path.glob("*out*")) == []


async def test_a_trained_fleet_never_answers_for_its_base_model(run, fleet, client, tmp_path):
    await fleet.spawn(client, model="base")
    await run(["a"], "before.jsonl", model="base", engine="sim")
    assert versions_in(tmp_path / "before.jsonl") == [0]
    await client.purge()
    await client.update_weights(40, own_folder(tmp_path, 40))
    with pytest.raises(RollqError, match=r"moved on to version 40.*another --queue.*leave out --model"):
        await run(["a"], "before.jsonl", model="base", engine="sim", overwrite=True)
    assert await has_no_jobs(client) and versions_in(tmp_path / "before.jsonl") == [0]


async def test_a_fleet_with_other_engine_settings_never_answers_for_a_worker(run, fleet, client):
    await fleet.start(sim_cache_tokens=128)
    with pytest.raises(RollqError, match=r"--max-model-len.*leave out --model"):
        await run(["a"], engine="sim")
    assert await has_no_jobs(client)


async def test_a_named_model_takes_no_row_from_an_update_during_the_run(run, client, tmp_path):
    await client.pause()
    running = asyncio.ensure_future(run(["a"], model="base", engine="sim"))
    await until_status(client, lambda status: status.queued and status.version == 0)
    await client.update_weights(1, own_folder(tmp_path, 1))
    await client.resume()
    with pytest.raises(RollqError, match="moved on to version 1"):
        await running
    assert rows_in(tmp_path / "out.jsonl") == []


async def test_an_output_is_refused_once_its_model_has_other_weights_under_the_same_name(tmp_path, monkeypatch):
    # The simulated engine's weights follow from its settings, as a folder's do from its files.
    arguments = (["a"], tmp_path / "out.jsonl", SHORT)
    library.run(*arguments, model="ckpt", engine="sim")
    monkeypatch.setenv("ROLLQ_SIM_EXPERTS", "2x2x4")
    with pytest.raises(RollqError, match="the weights have changed"):
        library.run(*arguments, model="ckpt", engine="sim")


class Answering(SimEngine):
    async def serve(self, exchange):
        exchange.respond(200, "application/json")
        exchange.write(b"{}")


@pytest.mark.parametrize("change", ["update", "rollback", "adapter"])
@pytest.mark.parametrize("kind", ["prompts", "requests"])
async def test_an_output_goes_on_only_under_the_weights_that_made_it(run, fleet, client, tmp_path, change, kind):
    body = {"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}}
    rows = ["a", "b"] if kind == "prompts" else [body | {"custom_id": id} for id in "ab"]
    await fleet.start(Answering)
    await client.update_weights(1, own_folder(tmp_path, 1))
    await client.load_adapter("tuned", 1, own_folder(tmp_path, 1))
    options = {"adapter": "tuned", "sampling": SHORT if kind == "prompts" else None}
    for _ in range(2):
        assert (await run(rows[:1], **options)).is_clean
    before = rows_in(tmp_path / "out.jsonl")
    if change == "adapter":
        await client.load_adapter("tuned", 2, own_folder(tmp_path, 2))
    else:
        await client.update_weights(
            100 if change == "update" else 1, own_folder(tmp_path, 2), rollback=change != "update"
        )
    for again in (rows[:1], rows):
        with pytest.raises(RollqError, match=r"the weights have changed: .* has rows from version 1 "):
            await run(again, **options)
    assert rows_in(tmp_path / "out.jsonl") == before


async def test_what_an_interrupted_run_left_in_the_queue_counts_only_under_its_weights(run, fleet, client, tmp_path):
    def give_up(report):
        if report.waiting:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        await run(["a", "b"], on_progress=give_up)
    await fleet.start()
    await until_status(client, lambda status: status.done == 2)
    await client.update_weights(100, own_folder(tmp_path, 100))
    await run(["a", "b"])
    assert versions_in(tmp_path / "out.jsonl") == [100, 100]


class Faulty(SimEngine):
    """It fails every prompt that begins with a `b`, until it is mended."""

    is_mended = False

    async def start(self, request):
        if not self.is_mended and request.prompt[0] == ord("b"):
            raise RuntimeError("the GPU fell off the bus")
        return await super().start(request)


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "out/", "out.jsonl/"])
async def test_a_row_that_failed_for_the_fleets_reasons_is_tried_again(run, fleet, client, tmp_path, output):
    worker = await fleet.start(Faulty, max_attempts=1)
    rows, options = ["a", "b", "c", [999_999]], {"shard_rows": 1 + ("." in output)} if output.endswith("/") else {}
    assert (await run(rows, output, **options)).causes.keys() == {"engine_error", "vocabulary"}
    before = [row for row in rows_in(tmp_path / output) if row["status"] == "done"]
    worker.host.engine.is_mended = True
    summary = await run(rows, output, **options)
    assert (summary.endings, summary.earlier) == ({"done": 3, "failed": 1}, 2)
    after = rows_in(tmp_path / output)
    assert len(after) == 4 and all(row in after for row in before)
    assert (await run([*rows[:3], "mended"], output, **options)).endings == {"done": 4}


async def test_collect_tries_a_row_again_that_failed_for_the_fleets_reasons(rollq, fleet):
    worker = await fleet.start(Faulty, max_attempts=1)
    await rollq("submit", "-", "--tag", "t", "--max-tokens", 2, stdin=b"a\nb\n")
    await rollq("collect", "t", "-o", "out.jsonl", status=1)
    worker.host.engine.is_mended = True
    await rollq("collect", "t", "-o", "out.jsonl")
    assert [(row["id"], row["status"]) for row in rollq.rows()] == [("1", "done"), ("2", "done")]


class Strict(SimEngine):
    """It refuses every request, as vLLM does those that need a flag, until it is mended."""

    is_mended = False

    async def serve(self, exchange):
        exchange.respond(200 if self.is_mended else 400, "application/json")
        exchange.write(b"{}")


async def test_a_request_that_the_fleets_flags_ruled_out_is_tried_again(rollq, run, fleet, tmp_path):
    worker = await fleet.start(Strict)
    good = {"custom_id": "good", "url": "/v1/completions", "body": {"prompt": "a"}}
    rows = [good, good | {"custom_id": "bad", "url": "/nowhere"}]
    await rollq("submit", "-", "--tag", "t", stdin="\n".join(map(json.dumps, rows)).encode())
    for is_mended, expected in ((False, {"failed": 2}), (True, {"done": 1, "failed": 1})):
        worker.host.engine.is_mended = is_mended
        assert (await run(rows, "run.jsonl", None)).endings == expected
        await rollq("collect", "t", "-o", "out.jsonl", status=1)
        done = [row["custom_id"] for row in rollq.rows() if (row["response"] or {}).get("status_code") == 200]
        assert len(rollq.rows()) == 2 and done == ["good"] * is_mended


async def test_collect_tries_no_row_again_under_other_weights(rollq, fleet, client, tmp_path):
    worker = await fleet.start(Faulty, max_attempts=1)
    await rollq("submit", "-", "--tag", "t", "--max-tokens", 2, stdin=b"a\nb\n")
    await rollq("collect", "t", "-o", "out.jsonl", status=1)
    worker.host.engine.is_mended = True
    await client.update_weights(100, own_folder(tmp_path, 100))
    assert "the weights have changed" in (await rollq("collect", "t", "-o", "out.jsonl", status=1)).err
    assert [(row["id"], row["status"]) for row in rollq.rows()] == [("1", "done"), ("2", "failed")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [("release", "earlier release"), ("option", "drop_answer was false"), ("row", "changed or gone")],
)
async def test_a_row_that_now_makes_another_job_names_the_true_cause_and_costs_no_other(
    run, fleet, tmp_path, change, cause
):
    await fleet.start()
    rows, output, note = [[QUESTION], [QUESTION, ANSWER]], tmp_path / "out.jsonl", tmp_path / ".out.jsonl.rollq"
    await run(rows, drop_answer=change == "row")
    if change == "release":
        note.write_text(json.dumps({name: json.loads(note.read_text())[name] for name in ("tag", "settings")}))
    elif change == "row":
        rows[1] = [QUESTION]
    before = sorted(rows_in(output), key=lambda row: row["id"])
    with pytest.raises(RollqError, match=f"1 result .* id '2': .*{cause}.* --redo-changed"):
        await run(rows)
    assert sorted(rows_in(output), key=lambda row: row["id"]) == before
    assert (await run(rows, redo_changed=True)).endings == {"done": 2}
    kept, redone = rows_in(output)
    assert kept == before[0] and bytes(redone["prompt_ids"]) == b"user: 2 + 2?\nassistant: "


async def test_a_prompt_that_continues_its_answer_ends_with_it(run, fleet, tmp_path):
    await fleet.start()
    await run([[QUESTION, ANSWER | {"prefix": True}]])
    assert bytes(rows_in(tmp_path / "out.jsonl")[0]["prompt_ids"]) == b"user: 2 + 2?\nassistant: 4"


class Prompts(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"a\n")

    do_HEAD = do_GET


@pytest.mark.parametrize("address", ["SECRET@{}", "{}/prompts?sig=SECRET", "{}/prompts.txt?key=a/SECRET"])
async def test_a_urls_login_and_query_never_reach_a_tag(run, fleet, tmp_path, address):
    await fleet.start()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Prompts) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            summary = await run("http://" + address.format(f"127.0.0.1:{server.server_port}"))
        finally:
            server.shutdown()
    written = (tmp_path / "out.jsonl").read_text() + (tmp_path / ".out.jsonl.rollq").read_text()
    assert summary.endings == {"done": 1} and "SECRET" not in written


def test_a_private_redis_has_an_append_only_file():
    with local_fleet(None, "q", ["--engine", "sim"]) as fleet, redis.Redis.from_url(fleet.url) as server:
        assert (server.info()["aof_enabled"], server.info()["maxmemory_policy"]) == (1, "noeviction")


async def test_the_same_file_gets_new_answers_from_new_weights(rollq, fleet, client, tmp_path):
    async def submit():
        return (await rollq("submit", rollq.prompts(1), "--max-tokens", 2)).out.strip()

    first = await submit()
    await fleet.start()
    await until_status(client, lambda status: status.done == 1)
    assert await submit() == first
    await client.update_weights(100, own_folder(tmp_path, 100))
    await rollq("collect", await submit(), "-o", "out.jsonl")
    assert versions_in(tmp_path / "out.jsonl") == [100]


async def test_a_tag_that_the_user_gives_never_returns_the_answers_of_earlier_weights(rollq, fleet, client, tmp_path):
    submit = ("submit", rollq.prompts(1), "--max-tokens", 2, "--tag", "eval", "--adapter", "tuned")
    await fleet.start()
    await client.load_adapter("tuned", 1, own_folder(tmp_path, 1))
    await rollq(*submit)
    await rollq("collect", "eval", "-o", "out.jsonl")
    await client.load_adapter("tuned", 2, own_folder(tmp_path, 2))
    assert "version 2 of the adapter 'tuned'" in (await rollq(*submit, status=2)).err
    await client.purge()
    await rollq(*submit)
    assert "submitted anew" in (await rollq("collect", "eval", "-o", "out.jsonl", status=2)).err


def test_default_tags_stay_the_same_from_release_to_release():
    assert tag_suffix("0123456789abcdef", []) == "0123456789ab"
    assert tag_suffix("d", [Weights(3, "base", "tuned", 2, "lora")]) == "v3-dac0283df57c"


async def test_a_tag_whose_record_only_names_its_weights_is_judged_by_its_jobs(rollq, fleet, client, tmp_path):
    async def name_the_weights_only():
        record = {"id": "first", "weights": "version 3", "rows": 1, "files": []}
        await client._queue.jobs.note_submission("t", json.dumps(record).encode())

    submit = ("submit", rollq.prompts(1), "--max-tokens", 2, "--tag", "t")
    await fleet.start()
    await client.update_weights(3, own_folder(tmp_path, 3))
    await rollq(*submit)
    await until_status(client, lambda status: status.done == 1)
    await name_the_weights_only()
    assert "1 already there" in (await rollq(*submit)).err
    await name_the_weights_only()
    await client.update_weights(4, own_folder(tmp_path, 4))
    assert "submitted under version 3" in (await rollq(*submit, status=2)).err


def test_the_results_in_hand_are_written_before_a_dead_worker_is_reported(tmp_path, monkeypatch):
    def check(_fleet, _remedy):
        if delivered:
            raise RollqError("the worker has exited")

    async def next_results(*arguments):
        delivered.extend(results := await real_next(*arguments))
        return results

    delivered, real_next = [], library.Batch.next
    monkeypatch.delenv("ROLLQ_REDIS", raising=False)
    monkeypatch.setattr(LocalFleet, "check", check)
    monkeypatch.setattr(library.Batch, "next", next_results)
    with pytest.raises(RollqError, match="has exited"):
        library.run(["a"], tmp_path / "out.jsonl", SHORT, engine="sim")
    assert len(rows_in(tmp_path / "out.jsonl")) == 1


async def test_a_row_that_the_queue_has_forgotten_is_an_error_until_it_is_submitted_again(rollq, fleet, client):
    await fleet.start()
    submit = ("submit", rollq.prompts(3), "--max-tokens", 2, "--tag", "t")
    await rollq(*submit)
    await until_status(client, lambda status: status.done == 3)
    await client.purge(["t:1"])
    await rollq("submit", "-", *submit[2:], stdin=b'{"id": "added", "prompt": "a"}')
    assert "3 done, 1 missing" in (await rollq("collect", "t", "-o", "out.jsonl", status=1)).err
    await rollq(*submit)
    await rollq("collect", "t", "-o", "out.jsonl")
    assert sorted(row["id"] for row in rollq.rows()) == ["0", "1", "2", "added"]
