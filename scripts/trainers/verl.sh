#!/usr/bin/env bash
# Builds .venv/tools/verl, with verl and rollq's base install. verl needs an older transformers than the workers.
set -euo pipefail
cd "$(dirname "$0")/../.."

prefix="$PWD/.venv/tools/verl"
[ "$prefix/ready" -nt "$0" ] && [ "$prefix/ready" -nt pyproject.toml ] && exit
[ -x "$prefix/bin/pip" ] || .venv/bin/python -m venv "$prefix"
torch=$(grep '^torch==' constraints.txt)
"$prefix/bin/pip" install -q "$torch" ||
    "$prefix/bin/pip" install -q "$torch" --index-url https://download.pytorch.org/whl/cpu
# verl's trainer imports the last five, which come with extras that need a GPU.
"$prefix/bin/pip" install -q "$torch" -e . verl==0.9.1 ray==2.61.0 transformers==5.10.4 peft==0.22.0 \
    TransferQueue==0.1.11 cachetools fastapi qwen_vl_utils uvicorn
touch "$prefix/ready"
