#!/bin/bash
# Trains under Slurm for as many jobs as it takes. The first word is the run's folder, and the rest are train's flags:
#
#     sbatch scripts/train.sbatch runs/first --model Qwen/Qwen3-VL-8B-Instruct --data chats.jsonl
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# This goes to the ranks, not to this script. Leave time for one step and one save.
#SBATCH --signal=USR1@600

# A run that fails is not requeued, since it would most likely fail again.
set -e
out=${1:?give the folder of the run, and then the flags of titanite train}
shift

srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${TITANITE:-./titanite}" train --out "$out" --resume --keep 2 "$@"

if [ -e "$out/unfinished" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
