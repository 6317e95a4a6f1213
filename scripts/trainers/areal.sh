#!/usr/bin/env bash
# Builds .venv/tools/areal. AReaL lists a hundred dependencies, among them a CUDA build of torch, so it gets only those
# that its trainer imports.
set -euo pipefail
cd "$(dirname "$0")/../.."

prefix="$(realpath .venv)/tools/areal"
[ "$prefix/ready" -nt scripts/trainers/areal.sh ] && exit
conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "AReaL needs a CPU build of torch from conda-forge; install micromamba" >&2; exit 1; }
rm -rf "$prefix"
"$conda" create -q -y -p "$prefix" -c conda-forge --override-channels \
    python=3.12 pip pytorch-cpu=2.10 'torchvision=0.25=cpu*' >/dev/null
"$prefix/bin/pip" install -q transformers==5.3.0 peft==0.18.1 datasets==5.2.0 torchdata==0.11.0 \
    omegaconf==2.4.0.dev2 hydra-core==1.4.0.dev1 ray==2.61.0 openai==3.77.0 \
    wandb==0.32.0 swanlab==0.6.12 trackio==0.47.0 tensorboardx==2.6.5 \
    aiofiles aiohttp colorama colorlog einops fastapi flask lark msgspec numba orjson psutil pybase64 pyzmq \
    setproctitle tabulate tenacity uvicorn uvloop
# AReaL imports triton when it saves a checkpoint, and never runs it on a CPU.
"$prefix/bin/pip" install -q --no-deps areal==1.0.4 triton==3.6.0
touch "$prefix/ready"
