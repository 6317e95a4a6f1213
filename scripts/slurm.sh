#!/usr/bin/env bash
# Installs Debian's Slurm for `make test-slurm`, which starts daemons of its own and uses no service of the machine's.
set -euo pipefail

[ "$(id -u)" = 0 ] || { echo "slurmd needs root; run this in a container or a VM of your own" >&2; exit 1; }
hash munged slurmctld slurmd sbatch ip 2>/dev/null && exit
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge iproute2 >/dev/null
