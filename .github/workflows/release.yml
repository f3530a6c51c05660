name: Release

# A tag makes a draft release. A run by hand only builds.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { program: ingero-analyze, target: x86_64-unknown-linux-gnu, os: ubuntu-24.04 }
          - { program: ingero-analyze, target: aarch64-unknown-linux-gnu, os: ubuntu-24.04-arm }
          - { program: ingero-analyze, target: aarch64-apple-darwin, os: macos-latest }
          - { program: ingero-analyze, target: x86_64-pc-windows-msvc, os: windows-latest }
          - { program: ingero-record, target: x86_64-unknown-linux-gnu, os: ubuntu-24.04 }
          - { program: ingero-record, target: aarch64-unknown-linux-gnu, os: ubuntu-24.04-arm }
    runs-on: ${{ matrix.os }}
    env:
      PROGRAM: ${{ matrix.program }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - name: Build the program and its wheel
        run: |
          if [ "$PROGRAM" = ingero-record ]; then folder=recorder; else folder=analyzer; fi
          .ci/build-wheel "$folder" --target "$TARGET" --out "$PWD/dist"
      - name: Install the wheel in a fresh virtualenv, and run the program
        run: |
          python3 -m venv trial
          if [ "$RUNNER_OS" = Windows ]; then programs=trial/Scripts; else programs=trial/bin; fi
          "$programs/python" -m pip install --no-index dist/*.whl
          if [ "$PROGRAM" = ingero-record ]; then
            "$programs/ingero-record" check --engine preload
          else
            "$programs/ingero-analyze" demo incident
          fi
      - name: Pack
        run: |
          name=$PROGRAM-$TARGET
          mkdir "$name"
          cp README.md LICENSE "$name"
          if [ "$PROGRAM" = ingero-record ]; then cp ebpf/LICENSE-* "$name"; fi
          if [ "$RUNNER_OS" = Windows ]; then
            cp "target/$TARGET/release/$PROGRAM.exe" "$name"
            7z a "dist/$name.zip" "$name"
          else
            cp "target/$TARGET/release/$PROGRAM" "$name"
            tar -czf "dist/$name.tar.gz" "$name"
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.program }}-${{ matrix.target }}
          path: dist/*

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum ingero[-_]* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes ingero[-_]* SHA256SUMS
