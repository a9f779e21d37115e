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
      image: rust:1.95.0-bookworm
      # The lab's own Docker engine cannot keep its data on an overlay filesystem.
      options: --privileged --volume /lab
    env:
      LAB_CACHE: /lab
    steps:
      - uses: actions/checkout@v4
        with:
          # The templates are compared with the latest release's.
          fetch-depth: 0
      - name: Let root use a checkout that the runner's user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: e2e/run capi
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: lab-logs
          path: target/lab
