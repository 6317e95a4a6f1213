"""How tests run vLLM: in float32, and small enough for several engines on one machine."""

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
