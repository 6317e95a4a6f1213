"""The list of commands, and how a failure becomes a message and an exit status."""

import signal
import sqlite3
import sys

import typer
from redis.exceptions import RedisError

from rollq.cli import batches
from rollq.cli.session import Interrupted, raise_on_signals
from rollq.cli.terminal import complain, show_logs
from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe

app = typer.Typer(
    help="A durable rollout queue for reinforcement learning on language models.",
    no_args_is_help=True,
    # Plain help starts faster, and a rich traceback would show passwords among the locals.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def worker() -> None:
    """Serve a queue."""
    raise typer.BadParameter("write `rollq worker` first, and its options after it")


for command in (batches.run, batches.submit, batches.collect):
    app.command()(command)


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
