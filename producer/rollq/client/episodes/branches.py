"""An episode's turns as training rows, and why there is more than one."""

from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from rollq_schemas.episodes import Entry, checksum
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.results import NO_TOKENS, Join, Result, Tokens


@dataclass(eq=False)
class Branch:
    """Turns of which each goes on from the tokens of the one before."""

    reason: str | None
    """Why its first turn continues no other branch. It is None for the episode's first."""
    turns: list[Result] = field(default_factory=list, repr=False)
    token_ids: Tokens = field(default_factory=lambda: NO_TOKENS, repr=False)
    """The last turn's prompt and reply, which hold those of all the others."""


def branches_of(entries: list[Entry], stored: dict[str, Result]) -> list[Branch]:
    """The turns get their whole prompts back, as views of their branch's tokens."""
    branches: dict[Branch, list[Entry]] = {}
    homes: dict[str, Branch] = {}
    numbers, askers = {entry.job: number for number, entry in enumerate(entries, 1)}, dict[str, int]()
    for number, entry in enumerate(entries, 1):
        join, home = stored[entry.job].join or Join(), homes.get(entry.after or "")
        if home is None or join.rewritten or branches[home][-1].job != entry.after:
            reason = _reason(entry, join, numbers.get(entry.after or ""), askers.get(entry.messages))
            home = Branch(reason if branches else None)
        branches.setdefault(home, []).append(entry)
        homes[entry.job], askers[entry.messages] = home, number
    # A branch takes its first tokens from one that began before it.
    for branch, own in branches.items():
        source = homes.get(own[0].after or "")
        _assemble(branch, [stored[entry.job] for entry in own], source.token_ids if source else NO_TOKENS)
        if checksum(branch.token_ids) != own[-1].checksum:
            raise CorruptRecord(f"the stored turns up to job {own[-1].job!r} are not those that the episode recorded")
    return list(branches)


def _reason(entry: Entry, join: Join, base: int | None, asked_before: int | None) -> str:
    if asked_before is not None:
        return f"a retry: the agent sent the messages of turn {asked_before} again"
    if base is None:
        return "the agent began a new conversation, or changed the messages that it began with"
    if join.rewritten is None:
        return f"the agent went back to turn {base}, and changed what follows it"
    return f"the agent {entry.edit} of turn {base}" if entry.edit else f"after turn {base}, {join.rewritten}"


def _assemble(branch: Branch, results: list[Result], source: Tokens) -> None:
    joins = [result.join or Join() for result in results]
    parts = [source[: joins[0].omitted]]
    length = len(parts[0])
    for result, join in zip(results, joins, strict=True):
        parts += (result.prompt_ids[length - join.omitted :], result.rollouts[0].token_ids)
        length += len(parts[-2]) + len(parts[-1])
    branch.token_ids = np.concatenate(parts)
    branch.token_ids.flags.writeable = False
    for result, join in zip(results, joins, strict=True):
        prompt = branch.token_ids[: join.omitted + len(result.prompt_ids)]
        branch.turns.append(replace(result, prompt_ids=prompt, join=replace(join, omitted=0)))
