"""How tests run vLLM: in float32, and small enough for several engines on one machine."""

from pathlib import Path

from rollq_schemas.limits import NEWEST_VLLM
from scripts.official_vllm import folder_of
from tests.support.tools import TOOLS, require
from tests.support.workers import python_path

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

# On one GPU the model runs in the engine core. A CPU gives it another process, which takes a third of each start.
ENVIRONMENT["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
OWN_PROCESS = ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}

PARSERS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
REASONING = ("--reasoning-parser", "deepseek_r1", "--structured-outputs-config.enable_in_reasoning", "true")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


def environment_of(build, *, async_scheduling=False):
    """`build` is `rebuild` for the CPU rebuild, `official` for the newest release, or the number of another."""
    folders, interpreted = [require(TOOLS / "torchvision")], {}
    if build != "rebuild":
        folders += [
            folder_of(NEWEST_VLLM if build == "official" else build),
            Path(__file__).parents[1] / "vllm/plugins",
        ]
        interpreted = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu"}
        interpreted |= {"TEST_ASYNC_SCHEDULING": "1"} if async_scheduling else {}
    # vLLM spends a process on looking at a model's class, and keeps the answer for only one release in a folder.
    cache = TOOLS / "cache" / build
    return ENVIRONMENT | interpreted | {"PYTHONPATH": python_path(*folders), "VLLM_CACHE_ROOT": str(cache)}
