"""Results made up for tests of batches, and a trainer's logprobs of a batch."""

import numpy as np

from rollq import Result, Rollout, Span

PADDINGS = ("right", "left", "split", "packed")


def made_up(prompt, *replies, **fields):
    """A result with a rollout for each reply. A reply is its tokens, or a dict of a rollout's fields."""
    rollouts = []
    for reply in replies:
        own = dict(reply) if isinstance(reply, dict) else {"token_ids": reply}
        tokens = np.array(own.pop("token_ids"), np.int32)
        own = {"logprobs": -np.ones(len(tokens), np.float32), "versions": [Span(0, "id", 0, len(tokens))]} | own
        rollouts.append(Rollout(token_ids=tokens, **own))
    return Result(**{"id": "job"} | fields, status="done", prompt_ids=np.array(prompt, np.int32), rollouts=rollouts)


def logprobs_of(model, batch):
    """They line up with `batch.logprobs[:, 1:]`."""
    inputs = batch.model_inputs
    logits = model(**inputs).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
