"""The reference pages, each as a series of paragraphs."""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import msgspec
import typer

import rollq
from rollq.cli.app import app
from rollq.gateway.app import REFUSED, ROUTES
from rollq.gateway.metrics import REGISTRY
from rollq.training.metrics import measure, step_metrics
from rollq.training.samples import Generated, Rewardable
from rollq_schemas.diagnosis import CAUSES
from rollq_schemas.metrics import of_queue
from rollq_schemas.queue.keys import NAMES
from rollq_schemas.results import NO_TOKENS
from rollq_schemas.status import QueueSettings
from rollq_worker.engines.vllm import flags
from rollq_worker.host.monitoring import _of_worker
from rollq_worker.settings import Settings
from scripts.reference.python_api import one_line, python_page

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs" / "reference"
SOURCES = [path for name in ("schemas", "producer", "worker") for path in (ROOT / name).rglob("*")]
# The first or the second argument of these calls is an error code.
RAISERS = ("Failure", "Fault", "Rejected", "RejectedHere", "_GroupFailed", "_failed", "ApiError")
IN_LUA = r"(?:code = |abort_job\(\w+, \w+, '\w+', |cancel_jobs\(ids, )'(\w+)'"


def meanings(name):
    return tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text())


def check(what, in_the_code, explained):
    if differing := set(in_the_code) ^ set(explained):
        raise SystemExit(f"scripts/reference and the code differ in these {what}: {sorted(differing)}")


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def bullets(entries):
    """A key may hold several names, with spaces between them."""
    return "\n".join(f"- {quoted(names.split())}: {one_line(text)}" for names, text in entries.items())


def refusals(reasons):
    """Names that are refused for the same reason share a line."""
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return bullets({" ".join(alike): f"{reason}." for reason, alike in names.items()})


def names_in(*tables):
    return [name for table in tables for key in table for name in key.split()]


def _commands(group, prefix):
    for name, command in group.commands.items():
        yield from (
            _commands(command, f"{prefix} {name}") if hasattr(command, "commands") else [(f"{prefix} {name}", command)]
        )


def _option(names, text, default):
    shown = "" if default in (None, False, "", (), []) else f" Default: `{default}`."
    return f"- `{names}`" + f": {one_line(text)}{shown}".removesuffix(": ")


def _worker_options():
    for field in msgspec.structs.fields(Settings):
        for meta in getattr(field.type, "__metadata__", ()):
            yield _option(f"--{field.name.replace('_', '-')}", f"{meta.description}.", field.default)


def commands_page():
    notes, seen = meanings("commands"), {}
    yield from ("# Commands", notes["introduction"])
    for title, command in _commands(typer.main.get_command(app), "rollq"):
        yield from (f"## {title}", one_line(command.help))
        lines, shared = [], []
        for one in command.params:
            is_argument = one.param_type_name == "argument"
            name = one.metavar if is_argument else one.get_help_record(typer.Context(command))[0]
            # An option is written out unless its last mention above says the same.
            if (line := _option(name, one.help, one.default)) == seen.get(one.opts[0]) and not is_argument:
                shared.append(one.opts[0])
            else:
                lines.append(line)
                seen[one.opts[0]] = line
        yield "\n".join(lines + [f"- As above: {quoted(shared)}"] * bool(shared))
        if title == "rollq worker":
            yield from (notes["worker"], "\n".join(_worker_options()), "It refuses these of vLLM's flags:")
            yield refusals({f"--{name.replace('_', '-')}": reason for name, reason in flags._REFUSED.items()})
            yield notes["refused"].format(formats=quoted(flags._LOAD_FORMATS), connectors=quoted(flags._KV_CONNECTORS))


def routes_page():
    notes = meanings("routes")
    yield from ("# The gateway's routes", notes["introduction"])
    for access, about in notes["access"].items():
        rows = [route for route in ROUTES if route.access == access]
        check(f"{access} routes", (next(iter(route.paths)) for route in rows), about["routes"])
        yield from (f"## {about['title']}", about["text"])
        lines = ((route.methods, quoted(route.paths), about["routes"][next(iter(route.paths))]) for route in rows)
        yield "\n".join(f"- {methods} {paths}: {one_line(text)}" for methods, paths, text in lines)
    check("levels of access", (route.access for route in ROUTES), notes["access"])
    yield from (notes["details"], "## Refused", "These get status 501, as do the new routes of a later vLLM.")
    yield refusals(REFUSED)


def errors_page():
    notes, raised, spelt = meanings("errors"), set(), set()
    for path in SOURCES:
        if path.suffix == ".lua":
            raised.update(re.findall(IN_LUA, path.read_text()))
        for node in ast.walk(ast.parse(path.read_text())) if path.suffix == ".py" else ():
            spelt.add(node.value if isinstance(node, ast.Constant) else None)
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in RAISERS:
                texts = (one.value for one in node.args[:2] if isinstance(one, ast.Constant))
                raised.update(text for text in texts if re.fullmatch("[a-z_]+", str(text)))
    explained = names_in(*notes.values())
    # A few codes reach their call through a variable, so the source need only spell those.
    check("error codes", raised | (spelt & set(explained)), explained)
    exceptions = (getattr(rollq, name) for name in rollq.__all__)
    yield from ("# Errors", "## Exceptions")
    yield bullets(
        {one.__name__: one.__doc__ for one in exceptions if isinstance(one, type) and issubclass(one, Exception)}
    )
    for title, codes in notes.items():
        yield from (f"## {title}", bullets(codes))


def _prometheus(families):
    lines = {}
    for family in families:
        labels = getattr(family, "_labelnames", None) or getattr(
            REGISTRY._names_to_collectors.get(family.name), "_labelnames", ()
        )
        own = ",".join(label for label in labels if label not in ("queue", "worker"))
        lines[family.name + "_total" * (family.type == "counter") + (f"{{{own}}}" if own else "")] = (
            family.documentation
        )
    return bullets(lines)


def metrics_page():
    notes = meanings("metrics")
    rollout = rollq.Rollout(token_ids=NO_TOKENS, logprobs=NO_TOKENS)
    episode = Rewardable("", 0, None, set(), [Generated(None, rollout, reward=0)], "", 0, info={"NAME": 0})
    stream = rollq.RolloutStream(rollq.Client(), [], batch_size=1, max_staleness=0)
    names = [*step_metrics([measure(episode)]), *(name.removeprefix("rollq/") for name in stream.metrics())]
    check("metrics of a stream", [*names, "env/NAME/...", "archive_errors"], names_in(notes["stream"]))
    check("causes", CAUSES, names_in(notes["causes"]))
    counts = {field.name: 0 for field in msgspec.structs.fields(rollq.QueueStatus) if field.required}
    queue = rollq.QueueStatus(**counts | {"queue": "", "workers": [], "settings": QueueSettings()})
    yield from ("# Metrics", "## A stream", notes["text"]["stream"], bullets(notes["stream"]))
    yield from ("## The queue", notes["text"]["queue"], _prometheus(of_queue(queue)))
    yield from ("These are the causes of `rollq_queue_problems`:", bullets(notes["causes"]))
    worker = _of_worker("", rollq.WorkerStatus(id="", state="serving"), is_redis_up=True)
    yield from ("## A worker", notes["text"]["worker"], _prometheus(worker))
    yield from ("## A gateway", notes["text"]["gateway"], _prometheus(REGISTRY.collect()))


def redis_page():
    notes = meanings("redis")
    keys = names_in(*(section["keys"] for section in notes["sections"] if not section.get("are_fields")))
    check("Redis keys", NAMES, (re.sub(":.*", ":", key) for key in keys))
    yield from ("# Redis keys", notes["introduction"])
    for section in notes["sections"]:
        yield from (f"## {section['title']}", section.get("text", ""), bullets(section["keys"]))
    yield notes["recipes"]


def pages():
    made = python_page, commands_page, routes_page, errors_page, metrics_page, redis_page
    mark = "<!-- `make docs` writes this page from the code. -->"
    texts = {page.__name__.removesuffix("_page"): [mark, *filter(None, page())] for page in made}
    return {f"{name}.md": "\n\n".join(part.strip() for part in parts) + "\n" for name, parts in texts.items()}
