# The operator's path under Cluster API's own controllers: with real cloud-init, and with the
# stock Docker provider and clusterctl. The lab needs root on Debian 12, hence the container.
name: Cluster API

on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

jobs:
  migrate:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: rust:1-bookworm
      # The lab's own Docker engine cannot keep its data on an overlay filesystem.
      options: --privileged --volume /lab
    env:
      LAB_CACHE: /lab
    steps:
      - uses: actions/checkout@v4
        with:
          # The templates are compared with the latest release's.
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version-file: e2e/capi/go.mod
          cache-dependency-path: e2e/capi/go.sum
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: e2e/run capi
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: lab-logs
          path: target/lab
