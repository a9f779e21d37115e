name: CI

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo fmt --all --check
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      - run: cargo test --locked
      - run: git grep -lE '^#!(/usr/bin/env |/bin/)(ba)?sh' -- ':!*.md' ':!*.rs' | xargs shellcheck

  # The tests on real etcd and kubeadm. The lab needs root on Debian 12, hence the container.
  lab:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: rust:1.95.0-bookworm
      # The machines' disks cannot be on an overlay filesystem.
      options: --privileged --volume /lab
    env:
      LAB_CACHE: /lab
    steps:
      - uses: actions/checkout@v4
        with:
          # Some tests read the latest release's files.
          fetch-depth: 0
          persist-credentials: false
      - name: Let root use a checkout that the runner's user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: lab-logs
          path: target/lab

  dependencies:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check licenses bans sources
