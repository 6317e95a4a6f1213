"""The list of commands, and how a failure becomes a message and an exit status."""

import logging
import signal
import sqlite3
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rollq.cli import archives, controls, data_sets, gateway, jobs, status, verify
from rollq.cli.command import Interrupted, Report, for_typer, note, raise_on_signals, say
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import RedisError
from rollq_schemas.text import describe, redact


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # A usage error quotes the argument that it is about, which may be a URL.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redact(message)
            raise


def _group(*commands: Callable[..., Report | None], **named: Callable[..., Report | None]) -> typer.Typer:
    # Plain help starts faster, and a rich traceback would show passwords among the locals.
    group = typer.Typer(cls=_Commands, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    for name, command in ({command.__name__.replace("_", "-"): command for command in commands} | named).items():
        group.command(name)(for_typer(command))
    return group


def worker() -> None:
    """Serve a queue."""
    raise typer.BadParameter("write `rollq worker` first, and its options after it")


app = _group(
    *(worker, gateway.gateway, data_sets.run, data_sets.submit, data_sets.collect),
    *(status.status, status.top, status.doctor, status.health, verify.verify),
    *(jobs.jobs, jobs.episodes, jobs.show, jobs.cancel, jobs.retry, jobs.purge, archives.report),
    *(controls.pause, controls.resume, controls.update_weights, controls.sleep, controls.wake),
    *(controls.reset_prefix_cache, controls.rpc, controls.configure),
)
_adapter = _group(load=controls.load_adapter, unload=controls.unload_adapter)
app.add_typer(_adapter, name="adapter", help="Load and unload LoRA adapters.")
_profile = _group(start=controls.start_profile, stop=controls.stop_profile)
app.add_typer(_profile, name="profile", help="Profile the engines.")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"rollq {metadata.version('rollq')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _rollq(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """A durable rollout queue for reinforcement learning on language models."""


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")


def run_app() -> None:
    log = logging.getLogger("rollq")
    log.addHandler(_LogHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    raise_on_signals()
    try:
        sys.exit(app(prog_name="rollq"))
    except Interrupted as stop:
        sys.exit(128 + stop.number)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except (RollqError, ValueError) as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else describe(error)
    except RedisError as error:
        message = f"Redis refused a command ({describe(error)}); `rollq doctor` checks the server"
    except sqlite3.OperationalError as error:
        message = f"cannot keep the list of jobs on disk ({error}); set TMPDIR to a folder with room"
    note(f"rollq: {redact(message)}", "red")
    sys.exit(2)
