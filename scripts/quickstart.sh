#!/usr/bin/env bash
# Trains on 2 stages, interrupts the run, resumes it, then resumes it as 2 replicas, and compares its losses
# with those of a run that was never stopped. It installs what it needs, and uses the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
use_environment
export DS_ACCELERATOR=cpu
mkdir -p "${DPD_RUNS:=runs}"
out=$(mktemp -d "$DPD_RUNS/quickstart-XXXX")

train() {
    local run=$1 port
    shift
    port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    deepspeed --num_gpus 2 --master_port "$port" --module ds_pipeline_data.train configs/quickstart.yaml \
        "output_dir=$out/$run" "$@" >> "$out/deepspeed.log"
}

echo "== 1. Sixty steps on 2 stages, uninterrupted"
train whole train.steps=60

echo "== 2. The same again, interrupted by SIGTERM after ten steps"
set -m  # The job gets a process group of its own, so the signal reaches it and nothing else.
train resumed train.steps=40 &
job=$!
set +m
trap 'kill -TERM -- "-$job" 2> /dev/null || true' EXIT
until [ -e "$out/resumed/checkpoints/latest" ]; do
    kill -0 "$job"
    sleep 0.05
done
kill -TERM -- "-$job"
wait "$job" 2> /dev/null || true
for _ in $(seq 50); do kill -0 -- "-$job" 2> /dev/null || break; sleep 0.1; done
trap - EXIT

echo "== 3. Resumed, up to step 40"
train resumed train.steps=40

echo "== 4. Resumed as 2 replicas of 1 stage, up to step 60"
train resumed train.steps=60 model.stages=1

python - "$out" <<'PYTHON'
import json, sys

whole, resumed = ([json.loads(line)["loss"] for line in open(f"{sys.argv[1]}/{run}/metrics.jsonl")] for run in ("whole", "resumed"))
print("\nstep  uninterrupted  resumed")
for step in (1, 10, 20, 30, 40, 50, 60):
    print(f"{step:4}  {whole[step - 1]:13.7f}  {resumed[step - 1]:.7f}")
gap = max(abs(a - b) for a, b in zip(whole, resumed, strict=True))
if whole[:40] != resumed[:40] or gap > 1e-3:
    sys.exit(f"The losses differ, by up to {gap:.1e}.")
print(f"Steps 1 to 40 are equal bit for bit. On the other layout, steps 41 to 60 are within {gap:.1e}.")
print(f"Next: .venv/bin/ds-pipeline-data status {sys.argv[1]}/resumed")
PYTHON
