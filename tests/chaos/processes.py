"""The programs of the long chaos run. They are forked from a process that has imported them, to start at no cost."""

import multiprocessing
import os
import signal
import sys

import uvloop
from msgspec.structs import force_setattr
from safetensors.numpy import load_file

import rollq.cli.app
import rollq.gateway.server
import rollq.weights.chain
import rollq.weights.pairs
import rollq_worker.__main__
import rollq_worker.host.arq_worker
from rollq_worker.engines.sim import engine, model
from tests.chaos.agent_trainer import number_of, train

STEP_MS, SLOWER = 4, 20

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__])


def worker(*arguments):
    """Its tokens depend on the values that it has loaded. SIGUSR1 slows its engine down, and SIGUSR2 ends that."""
    start = engine.SimEngine.__init__

    def start_with_switches(self, settings):
        start(self, settings)
        signal.signal(signal.SIGUSR1, lambda *_: force_setattr(settings, "sim_step_ms", STEP_MS * SLOWER))
        signal.signal(signal.SIGUSR2, lambda *_: force_setattr(settings, "sim_step_ms", STEP_MS))

    engine.SimEngine.__init__ = start_with_switches
    model.weights = lambda version, folder: version and number_of(version, _values_in(folder))
    sys.argv[1:] = ["--engine", "sim", "--sim-step-ms", str(STEP_MS), *arguments]
    sys.exit(rollq_worker.__main__.main())


def _values_in(folder):
    return load_file(folder / "model.safetensors")["weight"]


def gateway(*arguments):
    sys.argv[1:] = ["gateway", *arguments]
    rollq.cli.app.run_app()


def trainer(*arguments):
    uvloop.run(train(*arguments))


def _logging_to(log, program, arguments):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    program(*arguments)


class Process:
    def __init__(self, log, program, *arguments):
        self.name, self._log = log.stem, log
        self._process = _forks.Process(target=_logging_to, args=(log, program, arguments))
        self._process.start()
        self.pid, self.is_doomed = self._process.pid, False

    @property
    def status(self):
        return self._process.exitcode

    @property
    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def signal(self, number):
        if self.status is None:
            os.kill(self.pid, number)

    def kill(self):
        self.is_doomed = True
        self._process.kill()
        self._process.join()
