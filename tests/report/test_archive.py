"""What a reader finds in the folder that a stream writes."""

import os

import pyarrow.parquet
import pytest
from fsspec.implementations.local import LocalFileSystem

from rollq.training.samples import Seconds
from tests.support.archives import rollout, write_archive


@pytest.mark.parametrize("scheme", ["", "file://"])
async def test_no_file_shows_before_it_is_whole(tmp_path, monkeypatch, scheme):
    def looking(self, path, data):
        write(self, path, data[:100])
        seen.extend(file.name for file in tmp_path.glob("step-*"))
        write(self, path, data)

    seen, write = [], LocalFileSystem.pipe_file
    monkeypatch.setattr(LocalFileSystem, "pipe_file", looking)
    await write_archive(f"{scheme}{tmp_path}", [(step, [rollout("group", 0, 1.0)]) for step in (1, 2)])
    assert [name[:11] for name in seen] == ["step-000001"] and len([*tmp_path.iterdir()]) == 2


async def test_a_folder_whose_name_is_not_utf_8_is_read(rollq, tmp_path):
    await write_archive(folder := tmp_path / os.fsdecode(b"caf\xe9"), [(1, [rollout("group", 0, 1.0)])])
    assert (await rollq("report", folder, "--json")).json["samples"] == 1


async def test_only_a_failure_that_was_graded_has_a_time_of_grading(tmp_path):
    outcomes = [(None, 0), (("agent_error", "no sandbox"), 0), (("timeout", "no reward in time"), 5)]
    samples = [
        rollout("group", number, None, error=error, seconds=Seconds(grading=grading))
        for number, (error, grading) in enumerate(outcomes)
    ]
    await write_archive(tmp_path, [(1, samples)])
    assert pyarrow.parquet.read_table(tmp_path)["grading_seconds"].to_pylist() == [0, None, 5]
