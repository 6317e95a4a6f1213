#!/usr/bin/env bash
# Builds .venv/tools/harnesses, with the coding agents that `make test-all` runs.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix="$(realpath .venv)/tools/harnesses"
[ "$prefix/ready" -nt "$0" ] && exit
command -v npm >/dev/null || { echo "Claude Code and Codex come from npm; install Node.js 18 or newer" >&2; exit 1; }
# mini-swe-agent gets an environment of its own, so that LiteLLM does not change the other tests' packages.
.venv/bin/python -m venv --clear "$prefix"
"$prefix/bin/pip" install -q mini-swe-agent==2.4.6 litellm==1.115.1 uv==0.14.0
# verifiers installs these with uv when its harness starts, and the tests have no network.
scripts/trainer_clients.sh
.venv/tools/clients/bin/pip download -q -d "$prefix/wheels" openai mcp==2.0.0 httpx httpx2 tenacity certifi
npm install --silent --no-audit --no-fund --global --prefix "$prefix" @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4
touch "$prefix/ready"
