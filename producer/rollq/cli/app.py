"""The list of commands, and how a failure becomes a message and an exit status."""

import signal
import sqlite3
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer
from redis.exceptions import RedisError

from rollq.cli import collect, controls, doctor, gateway, jobs, overview, run, submit, verify
from rollq.cli.connecting import Interrupted, raise_on_signals
from rollq.cli.terminal import complain, say, show_logs
from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe

app = typer.Typer(
    no_args_is_help=True,
    # Plain help starts faster, and a rich traceback would show passwords among the locals.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"rollq {metadata.version('rollq')}")
        raise typer.Exit


@app.command()
def worker() -> None:
    """Serve a queue."""
    raise typer.BadParameter("write `rollq worker` first, and its options after it")


@app.callback()
def _version(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """A durable rollout queue for reinforcement learning on language models."""


def _add(*commands: Callable[..., None]) -> None:
    for command in commands:
        app.command()(command)


_add(run.run, submit.submit, collect.collect, overview.status, overview.top, jobs.jobs, jobs.show)
app.command("cancel", help="End jobs that are queued or running.")(jobs.cancel)
app.command("retry", help="Run failed, cancelled or expired jobs again.")(jobs.retry)
app.command("purge", help="Forget ended jobs and results, read or not.")(jobs.purge)
_add(gateway.gateway, doctor.doctor, verify.verify)
_add(controls.configure, controls.pause, controls.resume, controls.update_weights)
_add(controls.sleep, controls.wake, controls.reset_prefix_cache, controls.health, controls.rpc)

adapter = typer.Typer(help="Load and unload LoRA adapters.", no_args_is_help=True, rich_markup_mode=None)
adapter.command("load")(controls.load_adapter)
adapter.command("unload")(controls.unload_adapter)
app.add_typer(adapter, name="adapter")

profile = typer.Typer(help="Profile the engines.", no_args_is_help=True, rich_markup_mode=None)
profile.command("start")(controls.start_profile)
profile.command("stop")(controls.stop_profile)
app.add_typer(profile, name="profile")


def run_app() -> None:
    show_logs()
    raise_on_signals()
    try:
        app(prog_name="rollq")
    except Interrupted as stop:
        sys.exit(128 + stop.number)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except (RollqError, ValueError) as error:
        complain(str(error))
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else describe(error))
    except RedisError as error:
        complain(f"Redis refused a command ({describe(error)}); `rollq doctor` checks the server")
    except sqlite3.OperationalError as error:
        complain(f"cannot keep the list of jobs on disk ({error}); set TMPDIR to a folder with room")
    sys.exit(2)
