"""A real S3 server on loopback, and a local store that fails on demand."""

import os
import subprocess
import time
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tests.support.servers import free_port
from tests.support.tools import TOOLS, require

BUCKET = "rollq"
_FIRST_VOLUMES = 7
_KEY, _SECRET = "tester", "not-a-real-secret"


class S3Server:
    """SeaweedFS. It takes its keys from the environment, where s3fs finds them too, in every process of a test."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        ports = {f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer") for kind in ("", ".grpc")}
        options = ports | {"s3.port": self.port, "s3.port.grpc": free_port(), "s3.port.iceberg": 0}
        options |= {"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1"}
        options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 2000, "volume.max": 100}
        options |= {"volume.minFreeSpace": 0, "master.electionTimeout": "100ms"}
        flags = [f"-{name}={value}" for name, value in options.items()]
        self._command = [require(TOOLS / "seaweedfs/bin/weed"), "server", "-s3", *flags]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        self._before = dict(os.environ)
        os.environ.update(self.environment)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)
        self.files, deadline = fsspec.filesystem("s3"), time.monotonic() + 90
        while True:
            try:
                self.files.makedirs(BUCKET, exist_ok=True)
                self.files.pipe_file(f"{BUCKET}/ready", b"ready" * 1000)
                # Until a bucket has all its volumes, a write that was given up can still land, after its deletion.
                assert len(list(self.folder.glob(f"{BUCKET}_*.dat"))) >= _FIRST_VOLUMES
                return self
            except Exception:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.__exit__()
                    raise AssertionError((self.folder / "log").read_text()[-3000:]) from None
                time.sleep(0.2)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for name in self.environment:
            del os.environ[name]
        os.environ.update({name: value for name, value in self._before.items() if name in self.environment})

    def names(self, folder):
        self.files.invalidate_cache()
        return self.files.find(f"{BUCKET}/{folder}")


class FlakyFileSystem(LocalFileSystem):
    """`flaky://PATH`. A test sets `before`, which gets the operation and the path, and may raise or block."""

    protocol, cachable = "flaky", False
    before = staticmethod(lambda operation, path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _open(self, path, mode="rb", **options):
        type(self).before("read" if "r" in mode else "write", path)
        return super()._open(path, mode, **options)


fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
