"""A `solve` for a verifiers environment. A task is one of verifiers' own `Task` objects, with its setup and rewards."""

import verifiers.v1 as vf


async def verifiers(episode, task):
    config = vf.AgentConfig(
        model="policy",
        client={"type": "eval", "base_url": episode.base_url, "api_key_var": "UNUSED"},
        harness={"id": "bash"},
        runtime={"type": "subprocess"},  # Or "docker". The default is a hosted sandbox.
    )
    trace = await vf.make_agent(config).run(task)
    # A broken sandbox must not earn a reward of 0. rollq itself judges a call that was refused.
    if trace.has_error and trace.last_error.status_code is None:
        raise RuntimeError(trace.last_error)
    return trace.reward
