#!/bin/bash
# One paceline job on Slurm that survives preemption, its time limit and the loss of a node:
#
#     sbatch --nodes 4 examples/train.sbatch ctr /shared/train --checkpoint-every 1000 --out /shared/run
#
# The arguments are those of `paceline train`. Every node must see --out, have the key file, and have paceline on its
# PATH. For GPUs, add --gpus-per-task=1 to sbatch. NCCL is not encrypted, so it needs --set trusted_network=true.

#SBATCH --job-name=paceline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, the job saves a checkpoint and stops.
#SBATCH --signal=USR1@120

# Since Slurm 22.05, srun may not inherit the CPUs of a task from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" paceline train "$@" --on env --auto-resume
status=$?

# Slurm itself requeues a job that it preempts, or whose node fails. Status 130 means that the job has saved at a
# warning, and 137 that a task was killed. A plain scancel ends this script too, so a cancelled job does not come back.
if (((status == 130 || status == 137) && ${SLURM_RESTART_COUNT:-0} < 100)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
