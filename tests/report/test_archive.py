"""What a reader finds in a folder while a stream writes there."""

import pytest
from fsspec.implementations.local import LocalFileSystem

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
