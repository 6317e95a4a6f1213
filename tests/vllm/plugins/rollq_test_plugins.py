"""vLLM plugins for running an official release on a CPU. vLLM loads them in each of its processes."""

import dataclasses
import os


def schedule_asynchronously():
    """On request, asynchronous scheduling stays as a GPU would have it. The CPU platform turns it off."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    update = platform.check_and_update_config

    def keep_the_choice(vllm_config):
        chosen = vllm_config.scheduler_config.async_scheduling
        update(vllm_config)
        vllm_config.scheduler_config.async_scheduling = chosen

    if os.environ.get("TEST_ASYNC_SCHEDULING"):
        platform.check_and_update_config = staticmethod(keep_the_choice)


def hasten_the_interpreter():
    """Half of a step goes to work that changes no result."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        # Triton swaps its language for the interpreter's at every call. No kernel is compiled here, so that can stay.
        if function not in patched:
            patch(function)
            patched.add(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    # The checks for overflow are computed for every operation, and looked at only in Triton's debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
