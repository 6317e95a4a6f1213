"""The public names, with the signatures and the docstrings that the source gives them."""

import ast
import inspect
import itertools
import textwrap

import rollq
from rollq.bulk.progress import ProgressReport, Summary
from rollq.episodes.rows import Branch
from rollq.integrations.skyrl import InferenceEngine
from rollq.integrations.trl import RolloutFunc
from rollq.integrations.verl import ServerClient
from rollq.training.collate import LogprobGap
from rollq_schemas.results import Timing
from rollq_schemas.status import PublicationStatus, UpdateCost

# Users get these from a call, or import them from rollq.integrations.
FURTHER = (Branch, LogprobGap, ProgressReport, PublicationStatus, Summary, Timing, UpdateCost)
INTEGRATIONS = (RolloutFunc, InferenceEngine, ServerClient)
# The other members of these are another class's, another project's, or for rollq's own use.
ONLY_MEMBERS = {"Batch": ("ids", "already_there", "results"), "Branch": ("reason", "turns", "token_ids")}
ONLY_MEMBERS |= dict.fromkeys(("SyncClient", "SyncBatch", "SyncRolloutStream", "EpisodeStream"), ())
ONLY_MEMBERS |= dict.fromkeys((one.__name__ for one in INTEGRATIONS), ())
MADE_BY_ROLLQ = ("Batch", "SyncBatch", "Episode")


def one_line(text):
    return " ".join((text or "").split())


def _parsed(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _signature(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name not in ("self", "cls")]
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    returns = None if function.__name__ == "__init__" else _parsed(function).returns
    result = "" if returns is None or ast.unparse(returns) == "None" else f" -> {ast.unparse(returns)}".replace("'", "")
    return f"`{'await ' * inspect.iscoroutinefunction(function)}{name}{bare}{result}`"


def _is_shown(kind, name):
    return name.isidentifier() and not name.startswith("_") and name in ONLY_MEMBERS.get(kind.__name__, (name,))


def _fields(kind):
    """A record's fields, or the attributes that a constructor documents. A docstring follows its field."""
    body, bare = _parsed(kind).body, []
    made = [one for node in body if getattr(node, "name", "") == "__init__" for one in node.body]
    for node, following in itertools.pairwise([*body, *made, None]):
        doc = getattr(getattr(following, "value", None), "value", None) if isinstance(following, ast.Expr) else None
        if not isinstance(node, ast.AnnAssign | ast.Assign) or (node in made and not isinstance(doc, str)):
            continue
        name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0]).removeprefix("self.")
        if not _is_shown(kind, name):
            continue
        has_default = node not in made and isinstance(node.value, ast.Constant) and node.value.value
        shown = f"`{name}={ast.unparse(node.value)}`" if has_default else f"`{name}`"
        if isinstance(doc, str):
            yield from [f"- {', '.join(bare)}"] if bare else []
            yield f"- {shown}: {one_line(doc)}"
            bare = []
        else:
            bare.append(shown)
    yield from [f"- {', '.join(bare)}"] if bare else []


def _members(kind):
    for name, member in inspect.getmembers(kind, lambda one: inspect.isfunction(one) or isinstance(one, property)):
        if _is_shown(kind, name):
            shown = f"`{name}`" if isinstance(member, property) else _signature(name, member)
            yield f"- {shown}: {one_line(inspect.getdoc(member))}".removesuffix(": ")


def python_page():
    yield from ("# Python", "Import these from `rollq`. [The errors reference](errors.md) has the exceptions.")
    for thing in [*(getattr(rollq, name) for name in rollq.__all__), *FURTHER, *INTEGRATIONS]:
        name = thing.__name__
        if inspect.isclass(thing) and issubclass(thing, Exception):
            continue
        yield f"## {name}"
        if inspect.isfunction(thing):
            yield from (_signature(name, thing), one_line(thing.__doc__))
            continue
        has_own = any(getattr(node, "name", "") == "__init__" for node in _parsed(thing).body)
        if (has_own or thing in INTEGRATIONS) and name not in MADE_BY_ROLLQ:
            yield _signature(f"{thing.__module__}.{name}" if thing in INTEGRATIONS else name, thing.__init__)
        about = ast.get_docstring(_parsed(thing))
        yield one_line(about.partition("\n\n")[0] if name in MADE_BY_ROLLQ else about)
        yield "\n".join([*_fields(thing), *_members(thing)])
