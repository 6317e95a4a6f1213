"""How tests run vLLM: in float32, and small enough for several engines on one machine."""

import os

from tests.support.tools import TOOLS, require

ENGINE_FLAGS = (
    "--dtype",
    "float32",
    "--enforce-eager",
    "--kv-cache-memory-bytes",
    "256M",
    "--gpu-memory-utilization",
    "0.2",
)

# Left alone, every CPU engine binds itself to the same cores and spins there while idle.
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}

PARSERS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


def environment_of(build):
    """`rebuild` is the CPU rebuild in the virtual environment, and `official` is what set-up lays out beside it."""
    folders = [require(TOOLS / "torchvision"), *([require(TOOLS / "vllm-official")] if build == "official" else [])]
    interpreted = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu"}
    return (
        ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | (interpreted if build == "official" else {})
    )
