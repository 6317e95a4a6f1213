"""Runs vLLM's own tests of its HTTP server against that server, or against a gateway with one worker.

Usage: python -m tests.vllm_server_tests SOURCE vllm|gateway [pytest's options], where SOURCE is vLLM's unpacked source
release. Its tests are copied with SmolLM2-135M in the place of their models, and this module in the place of theirs
that starts a server. Comparing the two lists of outcomes shows where the gateway differs.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai

from tests.support.servers import RedisServer, free_port

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    *(f"openai/chat_completion/test_{name}.py" for name in ("chat", "chat_echo", "chat_completion")),
    "openai/completion/test_completion.py",
    "serve/tokenize/test_tokenization.py",
    "scale_out/token_in_token_out/test_serving_tokens.py",
)
ON_A_CPU = ("--dtype", "float32", "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.2", "--enforce-eager")
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
ENVIRONMENT |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


class RemoteOpenAIServer(contextlib.ExitStack):
    """The part of vLLM's class of this name that these tests use."""

    DUMMY_API_KEY, uds = "unused", None

    def __init__(self, model, flags, **_):
        super().__init__()
        self.model, self.flags = model, [*flags, *ON_A_CPU, "--no-enable-chunked-prefill"]

    def __enter__(self):
        try:
            return self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):

        self.host, self.port, adapters = "127.0.0.1", free_port(), []
        self.url_root = f"http://{self.host}:{self.port}"
        if os.environ["SERVER"] == "vllm":
            self._run(
                "vllm.entrypoints.openai.api_server",
                "--model",
                self.model,
                "--host",
                self.host,
                "--port",
                self.port,
                *self.flags,
            )
        else:
            if "--lora-modules" in self.flags:
                at = self.flags.index("--lora-modules")
                adapters, self.flags[at : at + 2] = [self.flags[at + 1].split("=")], []
            redis = self.enter_context(RedisServer(self.enter_context(tempfile.TemporaryDirectory())))
            self._run("rollq", "gateway", "--redis", redis.url, "--port", self.port, "--control")
            self._run("rollq_worker", "--redis", redis.url, "--model", self.model, "--grace", 0, "--", *self.flags)
        while not self._is_healthy():
            assert self._process.poll() is None, "the server has exited"
            time.sleep(1)
        for name, path in adapters:
            body = {"lora_name": name, "lora_path": path}
            httpx.post(self.url_for("v1/load_lora_adapter"), json=body, timeout=120).raise_for_status()
        return self

    def url_for(self, *parts):
        return "/".join([self.url_root, *parts])

    def get_async_client(self, **options):
        return openai.AsyncOpenAI(base_url=self.url_for("v1"), api_key=self.DUMMY_API_KEY, max_retries=0, **options)

    def _run(self, module, *arguments):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        self._process = self.enter_context(subprocess.Popen(command, env=os.environ | ENVIRONMENT))
        self.callback(self._process.terminate)

    def _is_healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(self.url_for("health")).is_success


def main(source, server, *options):
    import peft
    import transformers

    with tempfile.TemporaryDirectory() as name:
        folder, theirs = Path(name), Path(source) / "tests" / "entrypoints"
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder / "lora")
        shutil.copy(theirs / "conftest.py", folder)
        for file in FILES:
            text = (theirs / file).read_text().replace("from tests.utils ", "from tests.vllm_server_tests ")
            text = re.sub(r'"(HuggingFaceH4|facebook|Qwen)/[\w.-]+"', f'"{MODEL}"', text)
            text = re.sub(r"hf_api\(\)\.snapshot_download\(.*\)", repr(str(folder / "lora")), text)
            (folder / Path(file).name).write_text(text)
        command = [sys.executable, "-m", "pytest", "-v", "--timeout", "400", "-p", "no:cacheprovider", *options]
        return subprocess.call(command, cwd=folder, env=os.environ | {"SERVER": server, "PYTHONPATH": str(ROOT)})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
