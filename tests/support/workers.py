"""Workers for tests: in this process, where an engine can be made to misbehave, or as real processes."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.host.worker import Worker
from rollq_worker.settings import Settings
from tests.support.waiting import until

BIN = Path(sys.executable).parent


def python_path(*folders):
    """A PYTHONPATH that begins with these."""
    return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))


class WorkerProcess:
    def __init__(self, command, log, environment=None):
        self.log_file = Path(log)
        with self.log_file.open("wb") as output:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | (environment or {}),
            )

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def signal(self, number):
        self.process.send_signal(number)

    def engine_core(self):
        children = psutil.Process(self.process.pid).children()
        (core,) = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
        return core

    async def exit_status(self, timeout=60):
        await until(lambda: self.process.poll() is not None, timeout)
        return self.process.returncode

    async def joined(self, client, name, timeout=280):
        """The worker's id, once it has an engine."""

        async def find():
            assert self.process.poll() is None, self.log
            workers = (await client.status()).workers
            return [w.id for w in workers if w.id.rpartition("-")[0] == name and w.epoch >= 0]

        (self.id,) = await until(find, timeout)
        return self.id

    def stop(self):
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def worker_command(url, queue, *engine_flags, **options):
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    return [sys.executable, "-m", "rollq_worker", "--redis", url, "--queue", queue, *flags, "--", *engine_flags]


class Fleet:
    def __init__(self, url, queue, folder):
        self.url, self.queue, self.folder = url, queue, Path(folder)
        self.services, self.processes = [], []

    async def start(self, engine_class=SimEngine, **options):
        """A simulated worker in this process."""

        async def make_engine(settings, _model):
            return engine_class(settings)

        defaults = {"redis": self.url, "queue": self.queue, "engine": "sim", "grace": 0, "retry_delay": 0.01}
        defaults["fetch_patience"] = 0.1
        service = Worker(Settings(**defaults | options), make_engine)
        self.services.append(service)
        await service.start()

        async def has_joined():
            # A trainer goes by what Redis has heard, which is a heartbeat behind what the worker knows.
            heard = (await service.queue.control.snapshot()).status.workers
            return service.failed.done() or any(w.id == service.id and w.epoch >= 0 for w in heard)

        await until(has_joined)
        return service

    async def until_running(self, samples):
        """Wait until the workers in this process have that many samples in their engines."""
        await until(lambda: sum(service.status().running for service in self.services) >= samples)

    async def stop(self, service):
        self.services.remove(service)
        await service.stop()

    def run(self, command, environment=None):
        self.processes.append(WorkerProcess(command, self.folder / f"worker{len(self.processes)}.log", environment))
        return self.processes[-1]

    async def spawn(self, client, *engine_flags, environment=None, **options):
        """A worker process, simulated unless `engine` says otherwise."""
        options = {"engine": "sim", "grace": 0, "name": f"process{len(self.processes)}"} | options
        worker = self.run(
            worker_command(options.pop("redis", self.url), self.queue, *engine_flags, **options), environment
        )
        await worker.joined(client, options["name"])
        return worker

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        failures = [service.failed.result() for service in self.services if service.failed.done()]
        for service in list(self.services):
            await self.stop(service)
        # Off the loop, because a proxy on it may be their way to Redis.
        await asyncio.gather(*(asyncio.to_thread(worker.stop) for worker in self.processes))
        assert not failures
