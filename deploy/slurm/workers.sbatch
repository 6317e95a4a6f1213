#!/usr/bin/env bash
# Keeps workers running on a preemptible partition until scancel. The arguments are those of `rollq worker`:
#
#   sbatch --partition=spot --array=1-4 --gpus-per-node=8 --exclusive deploy/slurm/workers.sbatch \
#       --model MODEL --replicas 4 -- --tensor-parallel-size 2
#
# `rollq` must be on PATH, and ROLLQ_REDIS set, where you submit. docs/fleet.md has the rest.

#SBATCH --job-name=rollq-workers
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=TERM@60
#SBATCH --open-mode=append
set -u

# SIGKILL can follow SIGTERM after only KillWait, by default 30 s, and the handover may take 20 s of that.
export ROLLQ_GRACE=${ROLLQ_GRACE:-5}

# This shell gets SIGTERM only when Slurm ends the job itself: after scancel, or to requeue it for a preemption.
# The notices of GraceTime and --signal reach the workers alone. bash runs the trap once srun has returned.
trap 'exit 143' TERM

srun --kill-on-bad-exit rollq worker "$@"
status=$?

# 2 is for wrong options or a missing `rollq`, which another try would not cure.
[ "$status" != 2 ] || exit 2

# Slurm would take the job for completed or failed. It holds a requeued one back for cred_expire, so this cannot spin.
# One task of an array has the array's own id, which would requeue them all.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
echo "the workers ended with status $status; requeueing job $job"
for _ in {1..30}; do
    # scontrol would also revive a job that was cancelled a moment ago. Either command fails while slurmctld is away.
    state=$(squeue -h -j "$job" -o %T) && { [ "$state" != RUNNING ] || scontrol requeue "$job"; } && exit
    sleep 10
done
exit 1
