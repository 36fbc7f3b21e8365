#!/usr/bin/env bash
# Installs what the tests need into .venv-test, and runs them: Rust, then Python. Arguments go to pytest.
# With --quick first, it leaves out the tests that start a job. With --all, it adds the slow ones, and runs those of
# NCCL on torch's older backend too.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without bytecode on disk, each rank would compile torch anew.
unset PYTHONDONTWRITEBYTECODE
[ -x .venv-test/bin/uv ] || { python3 -m venv .venv-test && .venv-test/bin/pip install --quiet uv; }
. .venv-test/bin/activate
chosen='not slow'
case "${1:-}" in
  # A release build alone would take most of the minute.
  --quick) shift && chosen='not job' && export MATURIN_PEP517_ARGS='--profile dev' ;;
  --all) shift && chosen='' ;;
esac
uv pip install --quiet --reinstall-package tracediff --editable '.[test]'
cargo test --quiet --package tracediff-core
# Most of a job's time is spent waiting for a stall, so there are more workers than cores.
pytest --quiet --numprocesses 4 -m "$chosen" "$@"
if [ -z "$chosen" ]; then
  [ -d .venv-old-nccl ] || uv venv --quiet .venv-old-nccl
  uv pip install --quiet --python .venv-old-nccl --editable '.[test]' 'torch==2.11.*'
  .venv-old-nccl/bin/pytest --quiet --numprocesses 4 tests/recording/test_nccl*.py tests/recording/test_native.py
fi
