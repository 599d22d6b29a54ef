# Builds and tests each target on its own system. For a tag, it then drafts a release of the files.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
defaults:
  run:
    shell: bash
jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: linux-x86_64, runner: ubuntu-24.04 }
          - { target: linux-aarch64, runner: ubuntu-24.04-arm }
          - { target: windows-x86_64, runner: windows-2025 }
          - { target: macos-arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      PYTHONUTF8: "1"
    steps:
      # The frozen vectors and the samples must keep their bytes.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install -r tools/release/requirements.txt -r tests/packages/requirements.txt
      - run: python tools/release/release.py ${{ matrix.target }}
      - name: Build a llama-server to test with
        run: |
          python -m pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 -d build/llama
          cd build/llama
          tar -xf ./*.tar.gz --strip-components=1
          cmake -S vendor/llama.cpp -B objects -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF \
            -DGGML_METAL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
            -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
          cmake --build objects --config Release --target llama-server --parallel 3
          server=$(find objects/bin -type f \( -name llama-server -o -name llama-server.exe \))
          echo "KVTRIE_CURRENT_SERVER=$GITHUB_WORKSPACE/build/llama/$server" >>"$GITHUB_ENV"
      - run: python -m pytest tests/packages
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.target }}
          path: dist/*
          if-no-files-found: error
  publish:
    if: github.ref_type == 'tag'
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - run: |
          (cd dist && sha256sum -- *) >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" --notes "" dist/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
