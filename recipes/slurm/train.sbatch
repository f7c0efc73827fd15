#!/usr/bin/env bash
# Runs a recipe on a SLURM cluster, and saves and requeues it before each time limit.
#   sbatch train.sbatch recipe.yaml [key=value ...]
# Leave world_size out of the recipe: srun decides it. Its model_path must be on a shared file system.
#SBATCH --job-name=trainkit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks get SIGTERM this many seconds early. It must cover a step, a validation and a save.
#SBATCH --signal=TERM@300

# Jobs that share a node need different ports.
export MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

srun trainkit train -c "$@"
status=$?

# 143 is 128 + SIGTERM: the run has saved, and the same command resumes it.
# scancel ends this script too, so a cancelled job is not requeued.
if [[ $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
