#!/usr/bin/env bash
# A run that saves and requeues itself when its time is nearly up, or when it is preempted.
#   sbatch scripts/slurm.sbatch configs/multi_node.yaml /shared/run 'data.sources.web.path=/shared/*.idx'
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit: leave time for one step and one save.
#SBATCH --signal=B:USR1@600
set -uo pipefail
config=$1 output=$2
shift 2

# A file, because a launcher would die of the signal, or allow its ranks only 30 seconds.
stop_file=$output/STOP
if [[ $output == *://* ]]; then
    # The shell can't write to a URL. One rank that sees the file is enough, and this host runs some.
    stop_file=${TMPDIR:-/tmp}/ds_pipeline_data-$SLURM_JOB_ID.STOP
    set -- "$@" "stop.file=$stop_file"
fi
mkdir -p "$(dirname "$stop_file")" && rm -f "$stop_file"
warned=no
trap 'warned=yes; touch "$stop_file"' USR1

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$head:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --module ds_pipeline_data.train "$config" "output_dir=$output" "$@" &
job=$!

# A signal ends `wait` early, while the job is still saving.
while kill -0 "$job" 2> /dev/null; do wait "$job"; done
wait "$job"
status=$?
if [ "$warned" = yes ] && [ "$status" -eq 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
