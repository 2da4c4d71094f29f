#!/bin/bash
# One sandbox on each node, around all of that node's ranks. It has not been run under Slurm.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --propagate=MEMLOCK

leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun rdmashim run --policy /usr/share/doc/rdmashim/examples/policies/nccl.toml -- \
  torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-endpoint "$leader:29500" "$@"
