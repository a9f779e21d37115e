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
    # Fixes rustc, the C compiler, the linker and the packers. docs/install.md names it for those who rebuild.
    container: rust:1.95.0-bookworm
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Let root use and clone a checkout that the runner's user owns
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          git config --global --add safe.directory "$GITHUB_WORKSPACE/.git"
      - run: image/build "$ARCH"
      - name: Require the tag to be the crate's version
        run: test "$(target/dist/etcd-handoff --version)" = "etcd-handoff ${GITHUB_REF_NAME#v}"
      - run: image/check-reproducible "$ARCH"
      - name: Name the bare binary after its architecture
        working-directory: target/dist
        run: |
          rm etcd-handoff.sha256
          mv etcd-handoff "etcd-handoff-linux-$ARCH"
          sha256sum "etcd-handoff-linux-$ARCH" >"etcd-handoff-linux-$ARCH.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.arch }}
          path: target/dist/*
          if-no-files-found: error

  sbom:
    runs-on: ubuntu-24.04
    container: rust:1.95.0-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: anchore/sbom-action/download-syft@v0.24.0
        with:
          syft-version: v1.44.0
      - run: image/sbom >"etcd-handoff-${GITHUB_REF_NAME#v}.spdx.json"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-sbom
          path: etcd-handoff-*.spdx.json
          if-no-files-found: error

  # Only this job can sign. It runs none of the project's code, and no crate's build script.
  sign:
    needs: [check, build, sbom]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
      attestations: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - name: Add the templates, and list every file's checksum
        id: files
        working-directory: dist
        run: |
          cp ../capi-templates/*.yaml .
          sha256sum -- * >../SHA256SUMS
          mv ../SHA256SUMS .
          grep -E '  etcd-handoff.*(-linux-[a-z0-9_]+|\.tar\.gz|\.deb)$' SHA256SUMS >../programs.sha256
          echo "sbom=dist/etcd-handoff-${GITHUB_REF_NAME#v}.spdx.json" >>"$GITHUB_OUTPUT"
      - uses: sigstore/cosign-installer@v4.1.2
      - name: Sign the checksums, and verify them as the manual does
        working-directory: dist
        run: |
          cosign sign-blob --yes --bundle SHA256SUMS.sigstore.json SHA256SUMS
          cosign verify-blob --bundle SHA256SUMS.sigstore.json \
            --certificate-identity "https://github.com/$GITHUB_REPOSITORY/.github/workflows/release.yml@$GITHUB_REF" \
            --certificate-oidc-issuer https://token.actions.githubusercontent.com SHA256SUMS
      - uses: actions/attest-build-provenance@v4
        with:
          subject-checksums: dist/SHA256SUMS
      - uses: actions/attest@v4
        with:
          subject-checksums: programs.sha256
          sbom-path: ${{ steps.files.outputs.sbom }}
      - uses: actions/upload-artifact@v4
        with:
          name: signed
          path: dist/*
          if-no-files-found: error

  publish:
    needs: sign
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: signed
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
