"""The list of commands, and how a failure becomes a message and an exit status."""

import signal
import sqlite3
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rollq.cli import collect, controls, doctor, gateway, jobs, overview, run, submit, verify
from rollq.cli.connecting import Interrupted, raise_on_signals, with_option_groups
from rollq.cli.terminal import complain, say, show_logs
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


app = typer.Typer(
    cls=_Commands,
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


def _add(group: typer.Typer, *commands: Callable[..., None], **named: Callable[..., None]) -> None:
    for name, command in ({command.__name__.replace("_", "-"): command for command in commands} | named).items():
        group.command(name)(with_option_groups(command))


_add(app, run.run, submit.submit, collect.collect, overview.status, overview.top, jobs.jobs, jobs.show)
_add(app, cancel=jobs.cancel, retry=jobs.retry, purge=jobs.purge)
_add(app, gateway.gateway, doctor.doctor, verify.verify)
_add(app, controls.configure, controls.pause, controls.resume, controls.update_weights)
_add(app, controls.sleep, controls.wake, controls.reset_prefix_cache, controls.health, controls.rpc)

adapter = typer.Typer(help="Load and unload LoRA adapters.", no_args_is_help=True, rich_markup_mode=None)
_add(adapter, load=controls.load_adapter, unload=controls.unload_adapter)
app.add_typer(adapter, name="adapter")

profile = typer.Typer(help="Profile the engines.", no_args_is_help=True, rich_markup_mode=None)
_add(profile, start=controls.start_profile, stop=controls.stop_profile)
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
