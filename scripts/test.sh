#!/usr/bin/env bash
# Installs what it needs, then runs ruff, mypy, the import contract and the tests. Arguments go to pytest.
# With --fast as the first argument, it runs a quick selection of the tests; see docs/internals/testing.md.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
use_environment "[test]"

# With --config, ruff heeds no other project's settings that it finds in a folder here.
ruff check --config pyproject.toml .
ruff format --config pyproject.toml --check .
mypy
lint-imports
if [ "${1:-}" = --fast ]; then
    # The summary lists failures only, since hundreds of tests are skipped on purpose.
    exec pytest --numprocesses 2 --dist loadgroup --histories 3 --quiet -rfE "$@"
fi
# More processes than cores, because the tests of frozen and slow ranks mostly wait.
pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --quiet "$@"
