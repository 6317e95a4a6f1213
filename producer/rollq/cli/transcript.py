"""An episode as a person reads it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from rollq.cli.terminal import print_json, say
from rollq.client.episodes.episode import Episode
from rollq.client.episodes.ledger import Ledger
from rollq.client.episodes.messages import added_messages
from rollq.client.episodes.replies import reply_in, said_first, text_of
from rollq_schemas.queue import Queue
from rollq_schemas.results import Result
from rollq_schemas.text import counted, printable

_SHOWN_CHARS = 1500


class Transcript(NamedTuple):
    episode: Episode
    ledger: Ledger
    messages: dict[str, list[Any]]
    """By job, the messages that the turn added."""


async def read_transcript(queue: Queue, id: str) -> Transcript | None:
    if not await (ledger := Ledger(id, keeps_results=True)).refresh(queue):
        return None
    await (episode := Episode(queue, ledger))._load()
    return Transcript(episode, ledger, await added_messages(queue, ledger.turns))


def print_transcript(transcript: Transcript, *, as_json: bool) -> None:
    episode, ledger, messages = transcript
    numbers = {turn.id: number for number, turn in enumerate(episode.turns, 1)}
    branches: list[dict[str, Any]] = [
        {"reason": branch.reason, "turns": [_turn(numbers[turn.id], turn, messages[turn.id]) for turn in branch.turns]}
        for branch in episode.branches
    ]
    if as_json:
        fields = {name: getattr(episode, name) for name in ("id", "status", "reward", "error")}
        print_json(msgspec.to_builtins(fields | {"run": ledger.state.run, "branches": branches}))
        return
    ending = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    sizes = f"{counted(len(numbers), 'turn')} in {len(branches):,} branch{'' if len(branches) == 1 else 'es'}"
    say(f"episode {episode.id}: {episode.status}, {ending}, {sizes}", "bold")
    if failure := ledger.state.failure:
        say(f"{'cause' if episode.error else 'its last call was refused'}: {failure.code}: {failure.message}", "red")
    for number, branch in enumerate(branches, 1):
        say("")
        say(f"branch {number}" + (f": {branch['reason']}" if branch["reason"] else ""), "bold")
        for turn in branch["turns"]:
            _print_turn(turn)


def _turn(number: int, result: Result, messages: list[Any]) -> dict[str, Any]:
    assert result.response is not None
    (rollout,) = result.rollouts
    return {
        "number": number,
        "job": result.id,
        "messages": messages,
        "reply": reply_in(result.response)[0],
        "tokens": rollout.token_count,
        "finish_reason": rollout.finish_reason,
        "versions": list(dict.fromkeys(span.version for span in rollout.versions)),
        "adapter": result.adapter,
        "adapter_version": result.adapter_version,
        "sampling": result.sampling,
        "constrained": result.constrained,
    }


def _print_turn(turn: dict[str, Any]) -> None:
    for message in turn["messages"]:
        for label, text in _parts([message]):
            _print_text(label, text)
    versions = f"version {' and '.join(map(str, turn['versions']))}"
    versions += f" with {turn['adapter']} {turn['adapter_version']}" if turn["adapter"] else ""
    facts = [f"turn {turn['number']}", versions, counted(turn["tokens"], "token"), turn["finish_reason"]]
    say(f"  [{', '.join(facts + ['by a grammar'] * turn['constrained'])}]", "dim")
    for label, text in _parts(turn["reply"]):
        _print_text(label, text)


def _parts(messages: list[Any]) -> Iterator[tuple[str, str]]:
    if (said := said_first(messages)) is not None:
        yield from [("reasoning", said.reasoning)] if said.reasoning else []
        yield from [("assistant", said.text)] if said.text or not (said.calls or said.reasoning) else []
        yield from (("calls", f"{name}({msgspec.json.encode(arguments).decode()})") for name, arguments in said.calls)
        return
    for message in messages:
        part = "message", msgspec.json.encode(message).decode()
        with contextlib.suppress(AttributeError, TypeError):
            part = message.get("role") or "tool", text_of(message.get("content") or message.get("output")) or part[1]
        yield str(part[0]), str(part[1])


def _print_text(label: str, text: str) -> None:
    """Every line is indented, so that an agent's text cannot pass for a part of the transcript."""
    cut = text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}… (--json has all)"
    for index, line in enumerate(cut.split("\n")):
        say(f"  {'' if index else printable(label, 9):>9} | {line}")
