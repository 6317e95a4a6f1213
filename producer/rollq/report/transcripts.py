"""A sample's rows as a conversation that people can read."""

import contextlib
import json
from typing import Any, NamedTuple

from rollq.episodes.messages import labelled_parts
from rollq.report.reading import FIGURES, Sample
from rollq.training.archive_rows import PHASES
from rollq_schemas.text import counted

TRANSCRIPT = (*FIGURES, "prompt", "text", "reply", "meta", "info", "model", "turn_reward", "adapter", "adapter_version")
"""The columns that `transcript` needs."""
FACTS = ""
"""The label of a part that describes the parts after it."""

_NO_TEXT = "(The archive has only its token ids. To keep the text, sample with detokenize=True.)"
_PHASE_NAMES = dict(zip(PHASES, ("queue", "generation", "tools", "grading"), strict=True))


class Transcript(NamedTuple):
    title: str
    error: str | None
    notes: list[tuple[str, str]]
    """Its times, and what it has logged."""
    parts: list[tuple[str, str]]
    """Each text, with who or what says it."""


def transcript(sample: Sample, rows: list[dict[str, Any]]) -> Transcript:
    name = f"episode {sample.episode}" if sample.episode else f"rollout {sample.number}"
    facts = ["no reward" if sample.reward is None else f"reward {sample.reward:g}", counted(sample.tokens, "token")]
    facts += [f"staleness {sample.staleness}"] if sample.staleness else []
    facts += [f"truncated by {sample.truncated}"] if sample.truncated else []
    times = zip(_PHASE_NAMES.values(), sample.seconds, strict=True)
    spent = ", ".join(f"{phase} {seconds:,.2f} s" for phase, seconds in times if seconds is not None)
    notes = [("time", spent)] if spent else []
    for key, value in _decoded(rows[0]["info"], dict, {}).items():
        notes.append((f"logged {key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
    parts, branch = list[tuple[str, str]](), 0
    for row in rows:
        if row["turn"] is not None and (row["branch"] is None or row["branch"] != branch):
            branch = row["branch"]
            where = f"a side call to {row['model']}" if branch is None else f"branch {branch + 1}"
            parts.append((FACTS, f"{where}, without the messages that it shares with an earlier turn"))
        parts += (*_prompt(row["prompt"]), *_reply(row))
    title = "nothing was generated" if sample.number is None else f"{name}: {', '.join(facts)}"
    return Transcript(title, sample.error, notes, parts)


def _prompt(text: str | None) -> list[tuple[str, str]]:
    """It is plain text, a chat, or the body of an API request."""
    messages = _decoded(text, list, None)
    if messages is None:
        messages = _decoded(text, dict, {}).get("messages")
    if isinstance(messages, list) and all(isinstance(one, dict) and one.keys() & {"role", "type"} for one in messages):
        return [part for message in messages for part in labelled_parts([message])]
    return [("prompt", text)] if text else []


def _reply(row: dict[str, Any]) -> list[tuple[str, str]]:
    if row["tokens"] is None:
        return []
    facts = [] if row["turn"] is None else [f"turn {row['turn'] + 1}"]
    versions = " to ".join(map(str, dict.fromkeys((row["min_version"], row["max_version"]))))
    facts += [] if row["min_version"] is None else [f"version {versions}"]
    facts += [f"adapter {row['adapter']} {row['adapter_version']}"] if row["adapter"] else []
    facts += [counted(row["tokens"], "token"), str(row["finish_reason"])]
    facts += [] if row["turn_reward"] is None else [f"reward {row['turn_reward']:g}"]
    said = list(labelled_parts(_decoded(row["reply"], list, [])))
    return [(FACTS, ", ".join(facts)), *(said or [("assistant", _NO_TEXT if row["text"] is None else row["text"])])]


def _decoded(text: str | None, kind: type, otherwise: Any) -> Any:
    if text and text[0] in "[{":
        with contextlib.suppress(ValueError, RecursionError):
            return value if isinstance(value := json.loads(text), kind) else otherwise
    return otherwise
