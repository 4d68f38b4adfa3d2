#!/usr/bin/env bash
# From the checkout, with its environment active:
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 64 --time 4:00:00 launch/slurm.sbatch vit-b data.train=...
# MAE_LAUNCH names another launch file. MAE_RANKS_PER_NODE is for nodes with no GPU.
#SBATCH --job-name=mae
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# This script writes `stop` here. The trainer writes `requeue` once it has saved an unfinished run.
MAE_MAILBOX=$(mktemp -d "$PWD/.mae-job-XXXXXX") || exit
export MAE_MAILBOX
trap 'rm -rf "$MAE_MAILBOX"' EXIT
trap 'touch "$MAE_MAILBOX/stop"' TERM
# A job that is still starting cannot answer the warning, so it is requeued just before the limit.
trap 'touch "$MAE_MAILBOX/stop"; (sleep 270; [ -d "$MAE_MAILBOX" ] && scontrol requeue "$SLURM_JOB_ID") &' USR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # how long the launcher lets a save take after SIGTERM
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
ranks_per_node=${MAE_RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}

# shellcheck disable=SC2016 # SLURM_NODEID is each node's own
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "${MAE_LAUNCH:-launch/ddp.yaml}" \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * ranks_per_node)) \
  --main_process_ip "$first_node" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  train.py "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal ends `wait` early
wait "$step"
status=$?

[ "$status" = 143 ] && touch "$MAE_MAILBOX/requeue" # SIGTERM: preempted, perhaps before training began
# A job that was cancelled, or that Slurm is requeueing itself, is no longer RUNNING.
if [ -e "$MAE_MAILBOX/requeue" ] && [ "$(squeue --noheader --job "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID" || status=$?
fi
exit "$status"
