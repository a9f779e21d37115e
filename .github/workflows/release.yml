name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  check:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: image/build "$ARCH"
      - name: Require the tag to be the crate's version
        run: test "$(target/dist/etcd-handoff --version)" = "etcd-handoff ${GITHUB_REF_NAME#v}"
      - name: Name the bare binary after its architecture
        working-directory: target/dist
        run: |
          rm etcd-handoff.sha256
          mv etcd-handoff "etcd-handoff-linux-$ARCH"
          sha256sum "etcd-handoff-linux-$ARCH" >"etcd-handoff-linux-$ARCH.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/dist/*
          if-no-files-found: error

  publish:
    needs: [check, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/* capi-templates/*.yaml
        env:
          GH_TOKEN: ${{ github.token }}
