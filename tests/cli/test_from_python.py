"""`rollq.run`, and the commands on inputs of several files and on jobs from Python."""

import asyncio
import json

import datasets
import pandas
import pytest

import rollq as library
from rollq import InvalidJob, Job, RollqError, Sampling
from tests.support.waiting import until

SHORT = Sampling(max_tokens=3)
TESTS = "1 2 3\n" * 50_000


def call(fleet, *arguments, **options):
    return asyncio.to_thread(library.run, *arguments, redis=fleet.url, queue=fleet.queue, **options)


async def test_a_call_that_is_interrupted_goes_on_and_reports_its_progress(fleet, tmp_path):
    rows, output = datasets.Dataset.from_dict({"prompt": [f"q{i}" for i in range(30)]}), tmp_path / "out.parquet"
    await fleet.start()
    await call(fleet, rows.select(range(10)), output, SHORT, n=2)

    def give_up(report):
        if report.stage == "rollouts":
            raise TimeoutError

    with pytest.raises(TimeoutError):
        await call(fleet, rows, output, SHORT, n=2, on_progress=give_up)
    reports = []
    summary = await call(fleet, rows, output, SHORT, n=2, on_progress=reports.append)
    assert (summary.endings, summary.earlier, summary.tokens, summary.is_clean) == ({"done": 30}, 10, 120, True)
    last = {report.stage: str(report) for report in reports}
    assert list(last.values()) == ["reading 30", "resuming 10", "rollouts 30/30", "saving 0"]
    assert sorted(pandas.read_parquet(output)["id"].astype(int)) == list(range(1, 31))


async def test_it_starts_its_own_fleet_inside_a_running_loop(tmp_path):
    summary = library.run(
        iter(["a", {"nothing": 1}]), tmp_path / "o.jsonl", SHORT, engine="sim", system="S", prompt_text=True
    )
    assert (summary.endings, summary.bad_rows, summary.is_clean) == ({"done": 1}, 1, False)
    assert json.loads((tmp_path / "o.jsonl").read_text())["prompt_text"] == "system: S\nuser: a\nassistant: "


@pytest.mark.parametrize("options", [{"n": 0}, {"sampling": {"temperature": 9}}, {"priority": "high"}])
async def test_a_bad_setting_is_one_error(fleet, tmp_path, options):
    with pytest.raises(InvalidJob, match="a setting is not valid"):
        await call(fleet, ["a"], tmp_path / "out.jsonl", **options)
    assert list(tmp_path.glob("*out*")) == []


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
async def test_a_batch_file_is_refused_at_once_if_its_output_is_parquet(fleet, tmp_path, output):
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}
    with pytest.raises(RollqError, match=r"write to a \.jsonl file"):
        await call(fleet, [request], f"{tmp_path}/{output}")


async def test_several_files_run_as_one_and_a_large_column_comes_back(rollq, fleet, tmp_path):
    await fleet.start()
    (tmp_path / "more").mkdir()
    pandas.DataFrame({"prompt": ["a"], "reward_model": [{"ground_truth": TESTS}]}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "more" / "b.jsonl").write_text('{"prompt": "b", "sampling": {"max_tokens": 1}}\n')
    options = ("--max-tokens", 2, "--prompt-text")
    await rollq("run", "a.parquet", "more", "-o", "more/out.jsonl", *options)
    assert "2 from before" in (await rollq("run", "a.parquet", "more", "-o", "more/out.jsonl", *options)).err
    await rollq("submit", "a.parquet", "more/b*", "--tag", "t", *options)
    await rollq("collect", "t", "-o", "out.jsonl")
    for name in ("more/out.jsonl", "out.jsonl"):
        assert {
            (row["id"], row["prompt_text"]): (len(row["rollouts"][0]["text"]), row["meta"]) for row in rollq.rows(name)
        } == {
            ("1", "a"): (2, {"reward_model": {"ground_truth": TESTS}}),
            ("2", "b"): (1, {"sampling": {"max_tokens": 1}}),
        }


async def test_keys_that_json_lacks_come_back_as_text(fleet, tmp_path):
    await fleet.start()
    await call(fleet, [{"prompt": "a", "votes": {True: 3, None: 1, (1, "a"): 2}}], tmp_path / "out.jsonl", SHORT)
    assert json.loads((tmp_path / "out.jsonl").read_text())["meta"] == {"votes": {"true": 3, "null": 1, '[1, "a"]': 2}}


async def test_collect_finds_the_jobs_that_python_has_tagged(rollq, client, fleet):
    await fleet.start()
    jobs = [
        Job(id=id, prompt="a", sampling=SHORT, tag=tag, meta=id) for id, tag in (("x", "t"), ("y:1", "t"), ("z", "u"))
    ]
    await client.submit(jobs)
    for _ in range(2):
        await rollq("collect", "t", "-o", "out.jsonl")
        assert sorted((row["id"], row["meta"]) for row in rollq.rows()) == [("x", "x"), ("y:1", "y:1")]


async def test_jobs_are_found_by_version_and_session_without_a_scan(rollq, client, fleet, server, queue, checkpoint):
    await fleet.start(sim_step_ms=1, checkpoint_interval=0.05)
    await (await client.submit(Job(id="early", prompt="a", sampling=SHORT, session="s"))).results(30)
    long = await client.submit(Job(id="both", prompt="a", sampling=Sampling(max_tokens=1500)))

    async def has_begun():
        return (await client.jobs("both"))[0].tokens

    await until(has_begun)
    await client.update_weights(1, checkpoint, mode="interrupt")
    await long.results(30)
    await (await client.submit(Job(id="late", prompt="a", sampling=SHORT, session="s"))).results(30)

    async def listed(*filters):
        return [job["id"] for job in (await rollq("jobs", "--json", *filters)).json]

    def scans():
        return server.admin.info("commandstats").get("cmdstat_scan", {}).get("calls", 0)

    before = scans()
    assert await listed("--version", 0) == ["early", "both"]
    assert await listed("--version", 1) == ["both", "late"]
    assert await listed("--session", "s") == ["early", "late"]
    assert await listed("--episode", "s", "--version", 1) == ["late"]
    assert scans() == before
    await client.purge()
    assert server.admin.keys(f"rollq:{{{queue}}}:of_version:*") == []
