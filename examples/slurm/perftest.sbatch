#!/bin/bash
# Measures the bandwidth between two nodes. Nothing here knows of rdmashim.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

mapfile -t nodes < <(scontrol show hostnames)
port=$((20000 + SLURM_JOB_ID % 10000))
srun -N1 -n1 -w "${nodes[0]}" ib_write_bw -p "$port" "$@" &
until ss -ltn | grep -q ":$port "; do
  kill -0 $! || exit
  sleep 1
done
srun -N1 -n1 -w "${nodes[1]}" ib_write_bw -p "$port" "$@" "${nodes[0]}" && wait $!
