#!/usr/bin/env bash
# Installs what it needs, then runs ruff, mypy, the import contract and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
use_environment "[test]"

ruff check .
ruff format --check .
mypy
lint-imports
pytest --numprocesses 2 --dist loadfile --quiet "$@"
