#!/usr/bin/env bash
# Runs the tests on the oldest torch, transformers and DeepSpeed that pyproject.toml accepts. Arguments go to pytest.
# They are installed into .venv-floors, or into $DPD_VENV. Torch's default build takes about 5 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${DPD_VENV:-$PWD/.venv-floors}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
export VIRTUAL_ENV=$venv PATH="$venv/bin:$PATH"

mapfile -t floors < <(sed -nE 's/^    "(torch|transformers|deepspeed)>=([0-9.]+),.*/\1==\2/p' pyproject.toml)
[ "${#floors[@]}" -eq 3 ] || { echo "pyproject.toml doesn't give the three floors in the form name>=X,<Y." >&2; exit 1; }
echo "Testing on ${floors[*]}."
# Torch first and alone, because DeepSpeed's build looks for it.
python -m pip install --quiet "$(printf '%s\n' "${floors[@]}" | grep '^torch==')"
python -m pip install --quiet "${floors[@]}" --editable ".[test]"
python -m pip install --quiet --no-deps --constraint constraints.txt litdata mosaicml-streaming
# With the Triton of an old torch, DeepSpeed can't be imported on a machine without a GPU. The tests don't use it.
python -m pip uninstall --quiet --yes triton

pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --quiet "$@"
