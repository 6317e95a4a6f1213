"""The released commits, which are read from git's history."""

import functools
import io
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The newest comes first.
RELEASES = {
    "5f264b4": "5f264b4cbadac9c0456cfaed7733fd98dbd5b93c",
    "2005cee": "2005ceed6123f1986a2e2819fe1780eb17e31291",
}


def _git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


@functools.cache
def files_of(release, *patterns):
    """The content of each file by its path. There are none in a copy of the source that lacks the history."""
    if _git("cat-file", "-e", RELEASES[release]).returncode:
        _git("fetch", "origin", RELEASES[release])
    if (archive := _git("archive", RELEASES[release], *patterns)).returncode:
        return {}
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
