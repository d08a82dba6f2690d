#!/usr/bin/env bash
# Runs a command on each rank, and queues it again after a notice or at the time limit:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 4:00:00 train.sbatch python train.py
# After a hang or a failure, it queues it again up to three times. See docs/clusters.md.
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append

retries=3
# One line a failure. SLURM_RESTART_COUNT would count preemptions too.
failures=slurm-$SLURM_JOB_ID.failures

# --kill-on-bad-exit would signal ranks that are still saving, and make a failure look like a
# preemption. A rank whose peer has failed ends by itself, or else as hung.
srun --kill-on-bad-exit=0 dlrt run --restarts 0 -- "$@"
code=$?

if ((code == 0)); then
  rm -f "$failures"
elif ((code == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
elif echo "$code" >>"$failures" && (($(wc -l <"$failures") <= retries)); then
  scontrol requeue "$SLURM_JOB_ID"
else
  echo "The job failed with exit code $code, and will not be queued again." >&2
  rm -f "$failures"
fi
exit "$code"
