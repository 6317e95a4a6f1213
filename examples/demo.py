"""Generate groups of rollouts with a small chat model, on a Redis and a worker that start and stop by themselves."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
QUESTIONS = ["What is the capital of France?", "Name a fruit that is yellow.", "Why is the sky blue?"]


def show(result: dict) -> None:
    print(f"\n{result['meta']['question']}")
    for rollout in result["rollouts"]:
        spans = ", ".join(f"version {s['version']} made tokens {s['start']}:{s['end']}" for s in rollout["versions"])
        print(f"  {rollout['text']!r}")
        print(f"    ids {rollout['token_ids'][:4]}  logprobs {[round(x, 2) for x in rollout['logprobs'][:4]]}  {spans}")


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")
        rows = ({"messages": [{"role": "user", "content": question}], "question": question} for question in QUESTIONS)
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = ["--model", MODEL, "--n", "4", "--max-tokens", "24", "--temperature", "0.7"]
        command = [sys.executable, "-m", "rollq", "run", str(prompts), "-o", str(out), *options]
        if status := subprocess.run([*command, "--", "--max-model-len", "2048"], check=False).returncode:
            return status
        for line in out.read_text().splitlines():
            show(json.loads(line))
    return 0


if __name__ == "__main__":
    sys.exit(main())
