"""transformers as the judge of a teacher's scores, and the checks that run on more than one release of vLLM."""

import numpy as np
from msgspec.structs import replace

from rollq import Sampling, Session, collate
from rollq.episodes.sequences import attempts_of
from tests.support.models import TOLERANCE, VOCABULARY, forward, long_prompt


def assert_scores_match(model, groups, scores, *, own_top=True):
    rows = [turns for group in groups for turns in _rows(group)]
    batch = collate(groups, pad_id=0)
    for tokens, turns, found in zip(batch.input_ids, rows, scores, strict=True):
        at = np.concatenate([len(turn.prompt_ids) + np.arange(turn.rollouts[0].token_count) for turn in turns])
        logprobs = forward(model, tokens[: at[-1] + 1])[0].log_softmax(-1).numpy()[at - 1]
        assert_entries_match(logprobs, tokens[at], found, own_top=own_top)
        if not own_top:
            assert np.array_equal(found.top_ids, np.vstack([turn.rollouts[0].top_logprobs.token_ids for turn in turns]))


def assert_entries_match(logprobs, tokens, found, *, own_top=True):
    """`logprobs` has a row over the whole vocabulary for each of the tokens."""
    gaps = [logprobs[np.arange(len(tokens)), tokens] - found.logprobs]
    if found.top_ids is not None:
        gaps.append(np.take_along_axis(logprobs, found.top_ids, 1) - found.top_logprobs)
    if found.top_ids is not None and own_top:
        gaps.append(-np.sort(-logprobs)[:, : found.top_ids.shape[1]] - found.top_logprobs)
    gap = max(np.abs(one).max() for one in gaps)
    print(f"the largest gap is {gap:.1e}")
    assert all(np.abs(one).max() < TOLERANCE for one in gaps), f"scores are off by {gap}: {gaps[0]}"


def _rows(group):
    return [branch.turns for branches, _ in attempts_of(group) for branch in branches]


async def check_a_teacher(student, teacher, model):
    """Results and a session, sampled at a low temperature on one queue and scored on another."""
    sampling = Sampling(max_tokens=6, temperature=0.7, top_k=50, logprobs=256, ignore_eos=True)
    session = Session(long_prompt(1, 20))
    for _ in range(2):
        await session.generate(student, sampling, timeout=120)
        session.extend([6, 7, 8])
    groups = [*await student.generate([long_prompt(2), [5]], sampling, n=2, timeout=120), session]
    for top_k in (0, 256, "student"):
        scores = await teacher.score(groups, top_k=top_k, timeout=300)
        assert all(one.top_ids.shape[1] == 256 if top_k else one.top_ids is None for one in scores)
        assert_scores_match(model, groups, scores, own_top=top_k != "student")
    return groups


async def check_a_full_context(student, teacher, model, context):
    """The teacher's context is the student's, and the last token of the row fills it."""
    sampling = Sampling(logprobs=200, ignore_eos=True, max_tokens=3)
    (result,) = await student.generate([[1, 2]], sampling, timeout=120)
    result = replace(result, prompt_ids=long_prompt(3, context - 3).astype(np.int32))
    for top_k in (8, "student"):
        scores = await teacher.score([result], top_k=top_k, timeout=300)
        assert_scores_match(model, [result], scores, own_top=top_k != "student")


async def check_a_padded_student(teacher, result):
    """A student with more padding may name an id that the teacher lacks."""
    rollout = result.rollouts[0]
    ids = rollout.top_logprobs.token_ids.copy()
    ids[:, 1] = VOCABULARY + 5
    padded = replace(result, rollouts=[replace(rollout, top_logprobs=replace(rollout.top_logprobs, token_ids=ids))])
    (scores,) = await teacher.score([padded], top_k="student", timeout=120)
    assert np.array_equal(np.isneginf(scores.top_logprobs), ids >= VOCABULARY)
