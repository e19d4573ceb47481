#!/usr/bin/env bash
# A run with one rank for each GPU, which saves and requeues itself until it is finished.
# See docs/guides/clusters.md.
#   sbatch scripts/slurm.sbatch configs/multi_node.yaml /shared/run 'data.sources.web.path=/shared/*.idx'
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
# All of each node's memory. A site's default may not hold the copy of the training state that a background save makes.
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit: leave time for one step and one save.
#SBATCH --signal=B:USR1@600
set -uo pipefail

warned=no
trap 'warned=yes' USR1
# SLURM is ending the job. Stay, since the ranks may still be saving.
trap : TERM

if [ $# -lt 2 ] || [ -z "${SLURM_JOB_ID:-}" ]; then
    echo "Usage: sbatch [options] scripts/slurm.sbatch CONFIG OUTPUT_DIR [key=value ...]" >&2
    exit 2
fi
config=$1
output=${2%/}
shift 2
python=${PYTHON:-python3}
ranks_per_node=${SLURM_GPUS_ON_NODE:-${SLURM_NTASKS_PER_NODE:-1}}
# By these srun would bind each rank to its GPU, and a cgroup may then hide the others, which NCCL must reach. Not by
# --gpu-bind=none, with which SLURM 22.05 drops CUDA_VISIBLE_DEVICES: without cgroups, ranks would take others' GPUs.
unset SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_TRES_PER_TASK SLURM_TRES_BIND
# NCCL locks memory for InfiniBand, and SLURM would give the ranks the login node's limit on that.
ulimit -S -l hard

# The run is stopped by a file, because a signal would kill ranks that are still starting. The file's text tells it
# from one that the user has made. It is handled in Python, since the shell can't write to a URL.
stop_file=$output/STOP
own_stop_file() {
    "$python" - "$1" "$stop_file" << 'PYTHON'
import sys

import fsspec

action, location = sys.argv[1:]
text = b"Made by slurm.sbatch: the job's time is nearly up.\n"
try:
    storage, path = fsspec.url_to_fs(location)
    if action == "make":
        storage.pipe_file(path, text)
    elif storage.exists(path) and storage.cat_file(path) == text:
        storage.rm_file(path)
except Exception as error:
    sys.exit(f"slurm.sbatch can't {action} its stop file: {type(error).__name__}: {error}")
PYTHON
}

# The exit codes of --detailed-exit-codes. After each of them the run has got further, and has saved that.
finished=0
stopped_by_file=80
stopped_by_signal=81
stopped_by_time_limit=82
has_stopped() {
    (($1 == stopped_by_file || $1 == stopped_by_signal || $1 == stopped_by_time_limit))
}

train() {
    trap : TERM
    # No launcher stands between srun and the ranks, since one would kill them 30 seconds after a SIGTERM.
    srun --ntasks="$((SLURM_JOB_NUM_NODES * ranks_per_node))" --ntasks-per-node="$ranks_per_node" --kill-on-bad-exit=1 \
        "$python" -u -m ds_pipeline_data.train --detailed-exit-codes "$config" "$@" \
        "output_dir=$output" "stop.file=$stop_file"
}

# A busy controller drops requests, and one lost request would end the chain of jobs.
patient_scontrol() {
    for _ in 1 2 3 4; do
        scontrol "$@" && return
        sleep 5
    done
    scontrol "$@"
}

# Given the run's exit code, prints why the job should run again, or nothing if it shouldn't.
reason_to_requeue() {
    local status=$1 job
    # While SLURM delivers a signal, as at a preemption, SIGNALING hides the job's state.
    for _ in {1..30}; do
        job=$(patient_scontrol show job "$SLURM_JOB_ID")
        [[ $job == *JobState=SIGNALING* ]] || break
        sleep 1
    done
    if ((status == finished)); then
        return
    elif [[ $job == *JobState=* && $job != *JobState=RUNNING* && $job != *Reason=TimeLimit* ]]; then
        # It is cancelled, and a requeue would revive it. Or SLURM has requeued it already.
        return
    elif [ "$warned" = no ] && ((status == stopped_by_file)); then
        return
    elif [[ $job == *PreemptTime=[0-9]* ]]; then
        echo "it was preempted"
    elif ! has_stopped "$status"; then
        # It might fail in the same way for ever.
        return
    elif [ "$warned" = yes ] || [[ $job == *Reason=TimeLimit* ]]; then
        echo "its time is up"
    elif ((status == stopped_by_time_limit)); then
        echo "the run has reached stop.after_minutes"
    fi
}

if [[ $output != *://* ]]; then
    mkdir -p "$output" || exit 1
fi
# An earlier job that was killed may have left it.
own_stop_file remove

train "$@" &
training=$!
asked_to_stop=no
while kill -0 "$training" 2> /dev/null; do
    if [ "$warned" = yes ] && [ "$asked_to_stop" = no ] && own_stop_file make; then
        asked_to_stop=yes
    fi
    sleep 1
done
wait "$training"
status=$?
if [ "$asked_to_stop" = yes ]; then
    own_stop_file remove
fi

reason=$(reason_to_requeue "$status")
if [ -z "$reason" ]; then
    if has_stopped "$status"; then
        exit 0
    fi
    exit "$status"
fi
echo "Requeueing job $SLURM_JOB_ID, because $reason." >&2
patient_scontrol requeue "$SLURM_JOB_ID"
