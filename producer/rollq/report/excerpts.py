"""The groups that the report shows for one point, cut down until they fit that point's share of the file."""

import base64
import gzip
import math
from typing import Any, NamedTuple

import msgspec

from rollq.report.reading import Group, Sample, mean_reward
from rollq.report.summary import cause_of
from rollq.report.transcripts import FACTS, Transcript, transcript

# Each has the most samples of a group, parts of a sample and characters of a part. The first that fits wins.
_SIZES = ((16, 1000, 20_000), (8, 200, 5000), (4, 80, 2000), (2, 40, 1200), (2, 16, 500), (2, 8, 200), (1, 6, 100))
# Text seldom shrinks by more than this, so nothing larger is compressed to find that out.
_BEST_RATIO = 6
_MOST_CAUSES, _MOST_REWARDS = 8, 64
_KINDS = ("failed", "worst", "best", "ungraded")


class _Shown(NamedTuple):
    rank: float
    step: int
    group: Group
    samples: list[Sample]
    rows: Any
    """A table with the rows of `samples`, one after the other."""


class Excerpts:
    """For each environment, the best group, the worst, and one for each cause of failure."""

    def __init__(self) -> None:
        self._shown: dict[tuple[str, str, str], _Shown] = {}
        """By kind, environment and cause."""

    def offer(self, step: int, table: Any, groups: list[tuple[str, Group]]) -> None:
        """`groups` are those in the table, each with its environment."""
        ranks = {key: shown.rank for key, shown in self._shown.items()}
        chosen, causes = {}, sum(kind == "failed" for kind, _, _ in ranks)
        for environment, group in groups:
            bids = {("failed", environment, cause_of(one.failure)): 0.0 for one in group if one.failure}
            if (mean := mean_reward(group)) is not None:
                bids |= {("best", environment, ""): mean, ("worst", environment, ""): -mean}
            elif not bids and group[0].number is not None:
                bids["ungraded", environment, ""] = 0
            for key, rank in bids.items():
                is_new_cause = key[0] == "failed" and key not in ranks
                if rank > ranks.get(key, -math.inf) and not (is_new_cause and causes >= _MOST_CAUSES):
                    ranks[key], chosen[key], causes = rank, group, causes + is_new_cause
        for key, group in chosen.items():
            samples = _telling_first(group, key)[: _SIZES[0][0]]
            rows = table.take([row for sample in samples for row in sample.rows])
            self._shown[key] = _Shown(ranks[key], step, group, samples, rows)

    def packed(self, room: int) -> bytes:
        """At most `room` bytes, unless not even an empty list fits."""
        found: dict[tuple[str, str], tuple[dict[str, Any], list[Transcript]]] = {}
        for (kind, environment, _), shown in sorted(self._shown.items(), key=lambda item: _KINDS.index(item[0][0])):
            if (key := ("failed" if kind == "failed" else "graded", shown.group[0].group)) in found:
                found[key][0]["kind"] = kind if kind == "failed" else "best and worst"
            else:
                found[key] = _heading(kind, environment, shown), _transcripts(shown)
        groups, sizes = list(found.values()), list(_SIZES)
        while True:
            count, parts, chars = sizes[0]
            cut = [
                heading
                | {
                    "task": _cut(heading["task"], chars),
                    "samples": [_cut_down(one, parts, chars) for one in transcripts[:count]],
                }
                for heading, transcripts in groups
            ]
            text = msgspec.json.encode({"groups": cut, "left_out": len(found) - len(groups)})
            if not groups:
                return pack(text)
            if len(text) <= _BEST_RATIO * room and len(packed := pack(text)) <= room:
                return packed
            sizes, groups = (sizes[1:], groups) if sizes[1:] else (sizes, groups[: len(groups) * 2 // 3])


def pack(text: bytes) -> bytes:
    """In this form, nothing that a model wrote can end the element that holds it."""
    return base64.b64encode(gzip.compress(text, 5, mtime=0))


def _telling_first(group: Group, key: tuple[str, str, str]) -> list[Sample]:
    """The order is failed, highest, lowest, second highest and so on, so that any beginning shows the group's range."""
    failed = [one for one in group if one.error and key[0] == "failed" and cause_of(one.error) == key[2]][:1]
    rest = [one for one in group if one not in failed]
    rest.sort(key=lambda one: (one.reward is None, (one.reward or 0) * (1 if key[0] == "worst" else -1)))
    return failed + [rest[-(index + 1) // 2 if index % 2 else index // 2] for index in range(len(rest))]


def _heading(kind: str, environment: str, shown: _Shown) -> dict[str, Any]:
    first = shown.group[0]
    return {
        "kind": kind,
        "id": first.group,
        "step": shown.step,
        "filed_under": environment,
        "environment": first.environment,
        "dropped": first.dropped,
        "reward": mean_reward(shown.group),
        "rewards": [sample.reward for sample in shown.group[:_MOST_REWARDS]],
        "size": len(shown.group),
        "failures": sum(bool(sample.failure) for sample in shown.group),
        "task": shown.rows["meta"][0].as_py() or "",
    }


def _transcripts(shown: _Shown) -> list[Transcript]:
    rows = iter(shown.rows.to_pylist())
    return [transcript(sample, [next(rows) for _ in sample.rows]) for sample in shown.samples]


def _cut_down(whole: Transcript, parts: int, chars: int) -> dict[str, Any]:
    def pairs(items: list[tuple[str, str]]) -> list[tuple[str, str]]:
        if (more := len(items) - parts) > 0:
            items = [*items[: parts // 2], (FACTS, f"{more:,} more are left out here"), *items[-(parts // 2) :]]
        return [(_cut(label, 100), _cut(text, chars)) for label, text in items]

    error = whole.error and _cut(whole.error, max(chars, 500))
    return {"title": whole.title, "error": error, "notes": pairs(whole.notes), "parts": pairs(whole.parts)}


def _cut(text: str, chars: int) -> str:
    """The answer is usually at the end, so the middle goes. An episode may have logged half of a surrogate pair."""
    if (more := len(text) - chars) > 50:
        text = f"{text[: chars // 2]}\n[… {more:,} characters are left out …]\n{text[-(chars // 2) :]}"
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
