#!/usr/bin/env bash
# Runs a recorded job under Valgrind, and fails on any invalid access by tracediff's own native code.
# It needs Valgrind, and the environment that tests/run.sh makes. It takes a few minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
PYTHONMALLOC=malloc OMP_NUM_THREADS=1 valgrind --quiet --undef-value-errors=no --child-silent-after-fork=yes \
  --num-callers=4 --log-file="$folder/log" .venv-test/bin/python tests/jobs/native_calls.py "$folder"
if grep --before-context 2 --after-context 4 '_core' "$folder/log"; then
  exit 1
fi
