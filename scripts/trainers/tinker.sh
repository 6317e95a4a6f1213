#!/usr/bin/env bash
# Builds .venv/tools/tinker, with the Tinker SDK and SkyRL's Tinker server on JAX.
set -euo pipefail
cd "$(dirname "$0")/../.."

prefix="$PWD/.venv/tools/tinker"
[ "$prefix/ready" -nt scripts/trainers/tinker.sh ] && exit
conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "SkyRL needs Python 3.12 from conda-forge; install micromamba" >&2; exit 1; }
# The server starts its engine with `uv run`, and peft would bring a CUDA build of torch.
"$conda" create -q -y -p "$prefix" -c conda-forge --override-channels python=3.12 pip uv pytorch-cpu >/dev/null
"$prefix/bin/pip" install -q 'skyrl[tinker,jax]==0.5.0' tinker==0.27.2 jax==0.11.2 flax==0.12.12
touch "$prefix/ready"
