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


def repair_interpreter():
    """Triton's interpreter, which stands in for a compiler beside the official vLLM, fails on some of its kernels."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from vllm.v1.sample.ops import topk_topp_sampler

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def as_booleans(mask):
        # The masks of grammars and of draft tokens come as integers, and the interpreter takes only booleans.
        return TensorHandle(mask.data.astype(bool), mask.dtype)

    def load_by_any_mask(self, pointers, mask, *args):
        return load(self, pointers, as_booleans(mask), *args)

    def store_by_any_mask(self, pointers, values, mask, *args):
        return store(self, pointers, values, as_booleans(mask), *args)

    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load_by_any_mask, store_by_any_mask
    # It also fails on the kernel of top-k and top-p. This switches to vLLM's version of it in plain torch.
    topk_topp_sampler.HAS_TRITON = False
    if hasattr(topk_topp_sampler, "apply_top_k_top_p_cpu"):
        # The kernel behind this one is newer than the CPU kernels that there are to borrow.
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
