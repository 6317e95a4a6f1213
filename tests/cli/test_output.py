import contextlib
import json

import numpy as np
import pyarrow.json
import pyarrow.parquet
import pytest

from rollq import Failure, Result, Rollout, Span
from rollq.bulk import FileError
from rollq.bulk.output import Origin, make_output
from rollq.bulk.rows import as_row, encode_row
from rollq_schemas.results import TopLogprobs

ORIGIN = Origin("tag", {"n": 1})


def row(id, **fields):
    tokens = np.array([5, 6], np.int32)
    rollout = Rollout(
        token_ids=tokens, logprobs=np.array([-0.5, -1], np.float32), versions=[Span(0, "w", 0, 2)], **fields
    )
    return as_row(Result(id="-", status="done", prompt_ids=tokens, rollouts=[rollout], meta={"k": id}), str(id))


@contextlib.contextmanager
def opened(target, shard_rows=None, origin=ORIGIN, overwrite=False):
    with contextlib.closing(make_output(str(target), shard_rows)) as output:
        output.origin = output.open(origin, overwrite)
        output.earlier = [(row["id"], row["meta"]["k"]) for row in output.earlier_rows()]
        output.begin(output.origin, None)
        yield output


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(("name", "shard_rows"), [("o.jsonl", None), ("o.parquet", None), ("o.jsonl", 2), ("o", 2)])
def test_rows_survive_stopping_before_and_after_the_finish(tmp_path, monkeypatch, scheme, name, shard_rows):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    target = f"{scheme}{tmp_path}/new/{name}"
    with opened(target, shard_rows) as output:
        output.write([row(0), row(1), row(2)])
    for count in (3, 4):
        with opened(target, shard_rows, Origin("another tag", {"n": 1})) as output:
            assert (output.origin, output.earlier) == (ORIGIN, [(str(id), id) for id in range(count)])
            output.write([row(count)])
            output.finish()
    path = tmp_path / "new" / name
    files = sorted(path.iterdir()) if shard_rows else [path]
    load = pyarrow.json.read_json if name.endswith("jsonl") else pyarrow.parquet.read_table
    ids = [load(file)["id"].to_pylist() for file in files]
    assert ids == ([["0", "1"], ["2", "3"], ["4"]] if shard_rows else [["0", "1", "2", "3", "4"]])
    assert {file.name for file in path.parent.iterdir()} == {name, f".{name}.rollq"}


def test_a_folder_under_the_home_folder_needs_no_slash(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "shards").mkdir()
    with opened("~/shards") as output:
        output.write([row(0)])
        output.finish()
    assert [file.name for file in (tmp_path / "shards").iterdir()] == ["part-00000.parquet"]


def test_a_line_torn_by_a_crash_is_dropped(tmp_path):
    with opened(tmp_path / "o.jsonl") as output:
        output.write([row(0)])
    with (tmp_path / "o.jsonl").open("ab") as file:
        file.write(encode_row(row(1))[:40])
    with opened(tmp_path / "o.jsonl") as output:
        output.write([row(1)])
    assert [json.loads(line)["id"] for line in (tmp_path / "o.jsonl").read_text().splitlines()] == ["0", "1"]


def test_a_row_is_one_line_whatever_its_text(tmp_path):
    text = "a\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029\\\x85é"
    with opened(tmp_path / "o.jsonl") as output:
        output.write([row(0, text=text)])
    (line,) = (tmp_path / "o.jsonl").read_text().splitlines()
    assert json.loads(line)["rollouts"][0]["text"] == text


def test_nothing_is_overwritten_or_mixed_unasked(tmp_path):
    target = tmp_path / "o.jsonl"
    target.write_text("mine")
    with pytest.raises(FileError, match="--overwrite"), opened(target):
        pass
    assert target.read_text() == "mine"
    with opened(target, overwrite=True) as output:
        output.write([row(0)])
        with pytest.raises(FileError, match="another rollq"), opened(target):
            pass
    with pytest.raises(FileError, match="n was 1, now 2"), opened(target, origin=Origin("tag", {"n": 2})):
        pass
    with pytest.raises(FileError, match="shards need a folder"), opened(target, 5):
        pass
    target.write_text("mine again")
    with pytest.raises(FileError, match="did not write"), opened(target):
        pass
    assert target.read_text() == "mine again"


@pytest.mark.parametrize("name", ["o.jsonl", "o.parquet"])
def test_a_deleted_output_starts_new_jobs(tmp_path, name):
    with opened(tmp_path / name) as output:
        output.write([row(0)])
        output.finish()
    (tmp_path / name).unlink()
    with opened(tmp_path / name, origin=Origin("new", {"n": 1})) as output:
        assert (output.origin.tag, output.earlier) == ("new", [])


def test_parquet_holds_all_that_json_does(tmp_path):
    top = TopLogprobs(np.array([[1, 2]], np.int32), np.array([[-0.25, -np.inf]], np.float32))
    rows = [
        row(0, top_logprobs=top, stop_reason=7, experts=np.full((3, 2, 2), 300, np.uint16)),
        row(1, stop_reason="."),
    ]
    with opened(tmp_path / "o.parquet") as output:
        output.write(rows)
        output.finish()
    from_json = [json.loads(encode_row(row), parse_constant=pytest.fail) for row in rows]
    table = pyarrow.parquet.read_table(tmp_path / "o.parquet").to_pylist()
    assert [row | {"meta": json.loads(row["meta"])} for row in table] == from_json
    assert from_json[0]["rollouts"][0]["top_logprobs"]["logprobs"] == [[-0.25, float(np.finfo(np.float32).min)]]


def test_the_first_hundred_rows_show_every_type(tmp_path):
    failed = as_row(Result(id="-", status="failed", error=Failure("a", "b"), prompt_ids=np.empty(0, np.int32)), "late")
    with opened(tmp_path / "o.jsonl") as output:
        output.write([*map(row, range(300)), failed, row(300, stop_reason=".")])
        output.finish()
    ids = [json.loads(line)["id"] for line in (tmp_path / "o.jsonl").read_text().splitlines()]
    assert ids == ["0", "late", "300", *map(str, range(1, 300))]
