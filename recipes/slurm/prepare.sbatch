#!/bin/bash
# Prepare on CPU nodes, then train with the same recipe and the same ARROWFEED_CACHE:
#
#   export ARROWFEED_CACHE=/scratch/arrowfeed
#   sbatch recipes/slurm/prepare.sbatch recipes/sft/full.yaml --dataset_name '/scratch/corpus/*.parquet'
#
#SBATCH --job-name=arrowfeed-prepare
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

: "${ARROWFEED_CACHE:?must name a folder that every node and the training job can reach}"
recipe=${1:?give the training recipe}

# The tasks divide the shards through the cache, so they need no MPI and no rendezvous.
# In Slurm 22.05 and some later releases, srun does not inherit --cpus-per-task from the job.
srun --mpi=none --cpus-per-task="$SLURM_CPUS_PER_TASK" arrowfeed prepare --config "$recipe" "${@:2}"
