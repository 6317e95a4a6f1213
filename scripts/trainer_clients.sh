#!/usr/bin/env bash
# Builds .venv/tools/clients, with the clients of SkyRL and verifiers. They need a newer Python and an older openai
# than the other tests, so `make test-all` runs them from there.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix="$PWD/.venv/tools/clients"
[ "$prefix/ready" -nt "$0" ] && exit
conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "these clients need Python 3.12 from conda-forge; install micromamba" >&2; exit 1; }
"$conda" create -q -y -p "$prefix" -c conda-forge --override-channels python=3.12 pip pytorch-cpu >/dev/null
# SkyRL's client imports the rest, which come with extras that need a GPU.
"$prefix/bin/pip" install -q verifiers==0.4.0 skyrl==0.5.0 jaxtyping omegaconf orjson pybase64 ray skyrl-gym
touch "$prefix/ready"
