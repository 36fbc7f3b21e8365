name: CI
on: pull_request
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    container: rust:bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -qqy python3-dev python3-venv
      - run: rustup component add clippy rustfmt
      - run: .ci/run
