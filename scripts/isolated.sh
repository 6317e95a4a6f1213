#!/usr/bin/env bash
# Runs a command where it can reach nothing but loopback. Whatever the command has started ends together with it.
set -euo pipefail
exec unshare --map-root-user --net --pid --mount-proc --kill-child sh -c 'ip link set lo up && "$@"' sh "$@"
