name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64 }
          - { runner: ubuntu-24.04-arm, target: aarch64 }
          - { runner: macos-15, target: universal2-apple-darwin }
          - { runner: windows-2025, target: x64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --locked --out dist
      - name: Analyse a shipped trace with it
        shell: bash
        run: |
          pip install dist/*.whl
          tracediff check traces/healthy --expect-ranks 4
      - name: Record a job with it
        if: runner.os == 'Linux'
        run: |
          pip install torch numpy
          tracediff run -o runs -- torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp.py
          tracediff check runs --expect-ranks 2
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist
