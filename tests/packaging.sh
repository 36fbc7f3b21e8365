#!/usr/bin/env bash
# Installs the wheel, the sdist and the git repository, each into a bare environment outside the checkout, and has
# each analyse a shipped trace and then record a hang. Run it where torch, Accelerate, maturin and uv are installed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=$root/target OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
# This checks what is packaged, which needs no optimiser.
export MATURIN_PEP517_ARGS="--profile dev"
cd "$root"
maturin build --quiet --out "$scratch"
maturin sdist --out "$scratch"
cd "$scratch"

expect_the_fault() {
  local status=0
  "$@" >output 2>&1 || status=$?
  [ $status = 1 ] && grep -q 'rank 1 ran a different backward graph' output || { cat output && exit 1; }
}

for package in "$scratch"/*.whl "$scratch"/*.tar.gz "git+file://$root"; do
  uv venv --quiet --clear bare
  uv pip install --quiet --python bare --no-cache "$package"
  bare/bin/python -c 'import importlib.util; assert not importlib.util.find_spec("torch")'
  expect_the_fault bare/bin/tracediff analyze "$root/traces/skipped-loss" --format html
  expect_the_fault bare/bin/tracediff run --stall-after 3 --on-stall kill -- \
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 "$root/examples/skipped_loss.py"
  echo "ok: $package"
done
