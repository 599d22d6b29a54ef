#!/bin/sh
# Builds a current llama.cpp for this CPU, and kvtrie's engine module on it, so that the prefill is a
# fair one. Usage: native_engine.sh SOURCE_PACKAGE FOLDER. The module is
# FOLDER/engine/lib/libkvtrie_llama.so.
set -eu
folder=$(realpath "$2")
mkdir -p "$folder/source"
tar -xf "$1" -C "$folder/source" --strip-components=3 --wildcards '*/vendor/llama.cpp'
# The environment's flags ask for the oldest x86-64, and its headers are another llama.cpp's.
env -u CFLAGS -u CXXFLAGS -u CPPFLAGS cmake -S "$folder/source" -B "$folder/objects" -G Ninja \
  --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF \
  -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF \
  -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
  -DCMAKE_INSTALL_PREFIX="$folder/llama" -DCMAKE_INSTALL_LIBDIR=lib \
  -DCMAKE_SHARED_LINKER_FLAGS="-Wl,-rpath,$folder/llama/lib ${LDFLAGS:-}"
cmake --build "$folder/objects" --target install
cmake -S . -B "$folder/engine" -G Ninja --log-level=WARNING -DKVTRIE_BUILD_TESTS=OFF \
  -DKVTRIE_LLAMA_DIR="$folder/llama"
cmake --build "$folder/engine" --target kvtrie_llama
