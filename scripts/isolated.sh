#!/usr/bin/env bash
# Runs a command where it can reach nothing but loopback. Whatever the command has started ends together with it.
# With --as-root first, it makes no user namespace and so needs root. slurmd cannot set its groups in such a namespace.
set -euo pipefail
user=(--map-root-user)
[ "${1:-}" != --as-root ] || { user=(); shift; }
exec unshare "${user[@]}" --net --pid --mount-proc --kill-child sh -c 'ip link set lo up && "$@"' sh "$@"
