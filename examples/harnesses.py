"""A `solve` for each of Claude Code, Codex and mini-swe-agent, which starts the unmodified harness on an episode.

A task is a dict with a `folder` to work in, a `prompt`, and a shell command, `check`, that succeeds once it is solved.
The harness runs the model's commands as your own user, so put it in a container before you train a real model.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile

CONTEXT = 131072  # The length of the context of the workers' model.


async def run(command, task, **environment):
    """Run a harness on the task, and return 1 if the task's check passes afterwards."""
    with tempfile.TemporaryDirectory() as home:
        options = {
            "cwd": shutil.copytree(task["folder"], f"{home}/work"),
            "env": {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": tempfile.mkdtemp(dir=home), **environment},
            "stdin": subprocess.DEVNULL,
            "start_new_session": True,
        }
        for arguments in (command, ["sh", "-c", task["check"]]):
            process = await asyncio.create_subprocess_exec(*arguments, **options)
            try:
                await process.wait()
            finally:  # The stream cancels an episode that is stale or out of time.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return float(process.returncode == 0)


async def claude_code(episode, task):
    return await run(
        ["claude", "-p", task["prompt"], "--model", "policy", "--allowedTools", "Bash,Read,Edit,Write"],
        task,
        ANTHROPIC_BASE_URL=episode.base_url.removesuffix("/v1"),
        ANTHROPIC_API_KEY="unused",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",  # No telemetry, error reports or updates.
    )


async def codex(episode, task):
    settings = [
        "model=policy",
        f"model_context_window={CONTEXT}",
        "model_provider=rollq",
        "model_providers.rollq.name=rollq",
        f"model_providers.rollq.base_url={episode.base_url}",
        "sandbox_mode=danger-full-access",  # Your container is the sandbox.
        "approval_policy=never",
        "analytics.enabled=false",
        "check_for_update_on_startup=false",
    ]
    flags = [f"--config={setting}" for setting in settings]
    return await run(["codex", "exec", "--skip-git-repo-check", *flags, task["prompt"]], task)


async def mini_swe_agent(episode, task):
    return await run(
        ["mini", "--yolo", "--exit-immediately", "--model", "hosted_vllm/policy", "--task", task["prompt"]],
        task,
        HOSTED_VLLM_API_BASE=episode.base_url,
        MSWEA_CONFIGURED="1",  # No questions on the first start.
        MSWEA_COST_TRACKING="ignore_errors",  # The policy has no price.
        LITELLM_LOCAL_MODEL_COST_MAP="True",  # No download of prices.
    )
