"""Text and chat prompts as tokens, by vLLM's own renderer."""

from functools import lru_cache
from typing import Any

import numpy as np
from vllm.renderers.params import ChatParams

from rollq_schemas.jobs import Job
from rollq_schemas.text import describe
from rollq_worker.engines.base import Rejected, Rendered


@lru_cache(maxsize=1)
def _operators_template(flag: str) -> Any:
    # The function's own module differs between releases. This one has it in all.
    from vllm.entrypoints.launchers.api_server.app_state import load_chat_template

    return load_chat_template(flag)


async def render(renderer: Any, flags: Any, job: Job) -> Rendered:
    if job.chat_template is not None and not flags.trust_request_chat_template:
        raise Rejected("invalid_job", "a job's chat_template needs workers with `-- --trust-request-chat-template`")
    try:
        if isinstance(job.prompt, str):
            (rendered,) = await renderer.render_cmpl_async([{"prompt": job.prompt}])
        else:
            # Each sample of a group sends the images again, so they must not be left to a cache.
            _, (rendered,) = await renderer.render_chat_async(
                [job.prompt], _chat_params(flags, job), skip_mm_cache=True
            )
    except Exception as error:
        reason = describe(error)
        if "allowed domains" in reason:
            reason = "its image is at a URL that this worker may not fetch; send it as a data: URL"
        code = "context_length" if "context length" in reason else "invalid_job"
        raise Rejected(code, f"the prompt cannot be tokenised: {reason}") from error
    tokens = np.array(rendered["prompt_token_ids"], np.int32)
    return Rendered(tokens, rendered if rendered["type"] == "multimodal" else None)


def _chat_params(flags: Any, job: Job) -> Any:
    options = {"add_generation_prompt": True, **(flags.default_chat_template_kwargs or {})}
    options |= {**(job.chat_template_kwargs or {}), **({"tools": job.tools} if job.tools else {})}
    return ChatParams(
        chat_template=job.chat_template or (flags.chat_template and _operators_template(flags.chat_template)),
        chat_template_content_format=flags.chat_template_content_format,
        chat_template_kwargs=options,
    )
