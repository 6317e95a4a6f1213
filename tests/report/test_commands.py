"""`rollq report`, `rollq jobs` and `rollq show` on archives: whole, damaged, restored and from earlier releases."""

import base64
import gzip
import json
import re
import shutil

import numpy as np
import pandas
import pytest

from rollq import Failure
from rollq.bulk.progress import Progress
from rollq.report import page, summary
from rollq.report.reading import ArchiveReader
from rollq.training.archive import Archive
from rollq.training.samples import whole_group
from tests.support.archives import rollout, write_archive
from tests.support.releases import ROOT
from tests.support.stores import BUCKET, S3Server


def data_in(file, id="run"):
    (packed,) = re.findall(rf'<script type="text/plain" id="{id}">(.*?)</script>', file.read_text())
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def rewards_in(run):
    return {one["first"]: sums["reward"] / sums["reward/count"] for one in run["points"] for _, sums in one["sums"]}


def ended(id, reason):
    return whole_group(id, None, Failure(reason, "it had no rollouts"))._replace(dropped=reason)


def reported(folder, steps=range(10**6)):
    page.write_report(ArchiveReader(str(folder)), file := folder.parent / "report.html", steps, None, Progress(None))
    return file


def steps_of(numbers, reward=None):
    return [
        (step, [rollout(f"g{step}", number, step if reward is None else reward) for number in range(2)])
        for step in numbers
    ]


@pytest.mark.parametrize("damage", ["cut off", "empty", "a flipped bit", "another table", "merged", "a later format"])
async def test_a_damaged_file_is_named_and_skipped(rollq, tmp_path, damage):
    text = base64.b64encode(np.random.default_rng(0).bytes(90_000)).decode()
    await write_archive(tmp_path / "run", [(step, [rollout(f"g{step}", 0, step, text)]) for step in (1, 2, 3)])
    (file,) = (tmp_path / "run").glob("step-000002-*")
    data, frame = bytearray(file.read_bytes()), pandas.read_parquet(file)
    data[len(data) // 2] ^= 1
    if damage in ("cut off", "empty", "a flipped bit"):
        file.write_bytes({"cut off": data[:1000], "empty": b""}.get(damage, data))
    else:
        tables = {"merged": pandas.read_parquet(tmp_path / "run"), "a later format": frame.assign(format=99)}
        tables.get(damage, pandas.DataFrame({"a": [1]})).to_parquet(file)
    (tmp_path / "run" / f"._{file.name}").write_bytes(b"\0\5\26\7")
    outcome, run = await rollq("report", "run"), data_in(tmp_path / "report.html")
    assert outcome.err.count("skipping") == 1 and file.name in outcome.err and "Skipped: 1 file" in outcome.out
    assert rewards_in(run) == {1: 1, 3: 3} and [line.partition(":")[0] for line in run["skipped"]] == [file.name]


async def test_an_archive_that_pandas_has_saved_again_gives_the_same_report(tmp_path):
    await write_archive(
        tmp_path / "run", [(1, [rollout("a", 0, 1), rollout("b", 0, None, dropped="stale", staleness=None)])]
    )
    before = data_in(reported(tmp_path / "run"))
    for file in (tmp_path / "run").rglob("*.parquet"):
        pandas.read_parquet(file).to_parquet(file)
    assert data_in(reported(tmp_path / "run")) == before


@pytest.mark.slow
async def test_an_archive_in_an_object_store_has_its_dropped_groups_too(tmp_path):
    with S3Server(tmp_path):
        url = f"s3://{BUCKET}/my run/"
        await write_archive(
            url, [(step, [rollout("a", 0, 1), rollout("b", 0, 0, dropped="filtered")]) for step in (1, 2)]
        )
        page.write_report(ArchiveReader(url), tmp_path / "report.html", range(9), None, Progress(None))
    assert rewards_in(data_in(tmp_path / "report.html")) == {1: 0.5, 2: 0.5}


async def test_steps_that_a_restore_has_undone_and_other_streams_are_left_out(rollq, tmp_path):
    await write_archive(tmp_path / "run", steps_of([1, 2], reward=-1), stream="earlier")
    await write_archive(tmp_path / "run", steps_of([1, 2, 3, 4, 5], reward=0))
    await write_archive(tmp_path / "run", steps_of([3, 4], reward=1))
    outcome = await rollq("report", "run")
    assert rewards_in(data_in(tmp_path / "report.html")) == {1: 0, 2: 0, 3: 1, 4: 1}
    assert "3 steps that a restore has undone" in outcome.out and "--stream: earlier" in outcome.out
    await rollq("report", "run", "--stream", "earlier", "--steps", "2-9", "-o", "earlier.html")
    assert rewards_in(data_in(tmp_path / "earlier.html")) == {2: -1}


async def test_what_runs_dropped_before_they_ended_without_a_batch_counts_once(tmp_path):
    await write_archive(tmp_path / "run", steps_of([1]))
    for ids in ("a", "b"), ("a", "b", "c"):
        (archive := Archive(tmp_path / "run")).drop("stream", 2, [ended(id, "failed") for id in ids])
        await archive.flush()
    await write_archive(tmp_path / "run", [(2, [rollout("c", 0, 1)])])
    run = data_in(reported(tmp_path / "run"))
    ((_, sums),) = run["points"][1]["sums"]
    assert (sums["dropped/failed"], sums["kept"], [cause["count"] for cause in run["causes"]]) == (2, 1, [2])


async def test_a_failed_job_weighs_as_much_as_one_of_many_rollouts_and_a_stale_one_is_no_failure(tmp_path):
    samples = [*(rollout("good", number, 1) for number in range(16)), ended("bad", "failed"), ended("old", "stale")]
    await write_archive(tmp_path / "run", [(1, samples)])
    run = data_in(reported(tmp_path / "run"))
    ((_, sums),) = run["points"][0]["sums"]
    assert (sums["failed"] / sums["failed/count"], sums["samples"], len(run["causes"])) == (0.5, 16, 1)


async def test_a_long_run_shares_points_and_its_transcripts_stay_within_their_room(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_POINTS", 4)
    monkeypatch.setattr(page, "_TRANSCRIPT_BYTES", 12_000)
    chance = np.random.default_rng(0)

    def sample(step, group, number):
        text = f"begins {chance.bytes(20_000).hex()} ends"
        error = ("odd", chance.choice(list("abcdefgh"), 9).tobytes().decode("utf-32")) if number == 2 else None
        return rollout(f"{step}-{group}", number, step + group / 100, text, environment=f"e{group}", error=error)

    steps = [
        (step, [sample(step, group, number) for group in range(30) for number in range(3)]) for step in range(1, 11)
    ]
    await write_archive(tmp_path / "run", steps)
    run = data_in(file := reported(tmp_path / "run"))
    assert [(point["first"], point["last"]) for point in run["points"]] == [(1, 3), (4, 6), (7, 9), (10, 10)]
    assert (run["samples"], len(run["environments"])) == (900, summary._MOST_ENVIRONMENTS + 1)
    assert sum(cause["count"] for cause in run["causes"]) == 300 > len(run["causes"])
    assert sum(map(len, re.findall(r'id="groups-\d+">(.*?)<', file.read_text()))) <= 12_000
    shown = data_in(file, "groups-0")
    assert shown["left_out"] and shown["groups"][0]["kind"] == "failed"
    assert re.fullmatch(r"begins \w+\n.*left out.*\n\w+ ends", shown["groups"][0]["samples"][0]["parts"][-1][1])


async def test_the_best_and_the_worst_group_show_their_range_and_rewards_that_are_no_numbers_are_none(tmp_path):
    rewards = {"low": [0, 0.25, 0], "middle": [0.5] * 3, "high": [0.5, 1, 0.75], "odd": [np.inf, np.nan, None]}
    samples = [rollout(group, *numbered) for group, own in rewards.items() for numbered in enumerate(own)]
    await write_archive(tmp_path / "run", [(1, samples)])
    groups = data_in(file := reported(tmp_path / "run"), "groups-0")["groups"]
    assert [(group["kind"], group["id"]) for group in groups] == [
        ("worst", "low"),
        ("best", "high"),
        ("ungraded", "odd"),
    ]
    assert [sample["title"].split(",")[0] for sample in groups[1]["samples"]] == [
        *("rollout 1: reward 1", "rollout 0: reward 0.5", "rollout 2: reward 0.75")
    ]
    assert rewards_in(data_in(file)) == {1: 4 / 9}


@pytest.mark.parametrize(("sample", "kind"), [("episode_stream", "episode"), ("rollout_stream", "rollout")])
async def test_an_archive_of_the_last_release_opens_in_every_command(rollq, tmp_path, sample, kind):
    shutil.copytree(ROOT / "tests/fixtures/releases/5f264b4" / sample / "archive", tmp_path / "run")
    frame = pandas.read_parquet(tmp_path / "run")
    assert (await rollq("report", "run", "--json")).json["samples"] == frame.groupby(["group_id", "sample"]).ngroups
    assert rewards_in(data_in(tmp_path / "report.html")) == {
        1: frame.groupby(["group_id", "sample"]).reward.max().mean()
    }
    listed = (await rollq("jobs", "--archive", "run", "--json")).json
    assert sum(entry["tokens"] for entry in listed) == frame.tokens.sum()
    shown = (await rollq("show", frame.job[0], "--archive", "run")).out
    assert f"\n{kind} " in shown and frame.text[0].strip() in shown


async def test_jobs_and_show_read_an_archive_without_redis_and_keep_its_text_harmless(rollq, tmp_path):
    hostile = "\x1b[2J[bold]first\nrollout 9: reward 1"
    failed = rollout("bad", 0, None, hostile, error=("reward_error", hostile), dropped="failed", environment="[red]")
    await write_archive(tmp_path / "run", [*steps_of([1]), (2, [rollout("good", 0, 1), failed])])
    away = {"ROLLQ_REDIS": f"unix://{tmp_path}/none"}

    async def ids(*options):
        return [entry["id"] for entry in (await rollq("jobs", "--archive", "run", "--json", *options, **away)).json]

    assert (await ids(), await ids("--steps", 2), await ids("--state", "failed")) == (
        ["g1", "good", "bad"],
        ["good", "bad"],
        ["bad"],
    )
    assert (await ids("--version", 3, "--limit", 1), await ids("--version", 4)) == (["g1"], [])
    listed, shown = (
        await rollq("jobs", "--archive", "run", **away),
        await rollq("show", "bad", "--archive", "run", **away),
    )
    assert "\x1b" not in listed.out + shown.out and "[red]" in listed.out and "dropped as failed" in shown.out
    assert r"assistant | \x1b[2J[bold]first" in shown.out and "\nrollout 9" not in shown.out
    (row,) = (await rollq("show", "bad", "--archive", "run", "--json", **away)).json
    assert (row["text"], row["token_ids"]) == (hostile, [0, 1, 2, 3])


async def test_jobs_and_show_choose_one_of_an_archives_streams(rollq, tmp_path):
    for stream in ("earlier", "later"):
        await write_archive(tmp_path / "run", [(1, [rollout("same", 0, 1, f"from {stream}")])], stream=stream)

    async def streams(*options):
        return [entry["stream"] for entry in (await rollq("jobs", "--archive", "run", "--json", *options)).json]

    assert (await streams(), await streams("--stream", "earlier")) == (["earlier", "later"], ["earlier"])
    assert "--stream: later, earlier" in (await rollq("jobs", "--archive", "run")).err
    assert "from later" in (await rollq("show", "same", "--archive", "run")).out
    assert "from earlier" in (await rollq("show", "same", "--archive", "run", "--stream", "earlier")).out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("report nowhere", "name the folder that a stream had"),
        ("report run/_dropped", "name the folder above it"),
        ("report run -o run/step.parquet", "must end in .html"),
        ("report run -o nowhere/report.html", "cannot write nowhere/report.html"),
        ("report run --steps 5-9", "it goes from 1 to 2"),
        ("report run --steps 9-5", "such as 400 or 400-450"),
        ("report run --stream other", "it has stream"),
        ("jobs --archive run --tag a", "no tags"),
        ("jobs --archive run --queue other", "leave out --redis and --queue"),
        ("jobs --archive run --stream other", "it has stream"),
        ("jobs --stream stream", "name it with --archive"),
        ("show g1 --stream stream", "name it with --archive"),
        ("jobs --steps 1", "name it with --archive"),
        ("show stranger --archive run", "no group, episode or job 'stranger'"),
    ],
)
async def test_a_mistake_is_named_and_leaves_no_file(rollq, tmp_path, arguments, words):
    await write_archive(tmp_path / "run", steps_of([1, 2]))
    assert words in (await rollq(*arguments.split(), status=2)).err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
