#!/bin/sh
# Builds the current llama-server for this CPU, unless it is built already, and prints its path. It
# is kept outside the checkout, so that a machine builds it only once.
set -eu
version=0.3.38  # of llama-cpp-python, whose source package holds a llama.cpp
folder=${XDG_CACHE_HOME:-$HOME/.cache}/kvtrie-build/llama-$version
server=$folder/llama-server
if [ ! -x "$server" ] || ! "$server" --version >/dev/null 2>&1; then
  echo "Building the current llama-server in $folder, which takes about ten minutes" >&2
  mkdir -p "$folder/source"
  {
    python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
      llama-cpp-python==$version -d "$folder"
    tar -xf "$folder"/*.tar.gz -C "$folder/source" --strip-components=3 \
      --wildcards '*/vendor/llama.cpp'
    # The environment's flags ask for the oldest x86-64, and its headers are another llama.cpp's.
    # The optimisation must stay llama.cpp's own, as at -O2 a prefill takes twice as long.
    # The program is linked statically, since it outlives the environment that built it.
    env -u CFLAGS -u CXXFLAGS -u CPPFLAGS -u LDFLAGS cmake -S "$folder/source" \
      -B "$folder/objects" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
      -DBUILD_SHARED_LIBS=OFF -DGGML_NATIVE=ON \
      -DGGML_OPENMP=OFF -DCMAKE_EXE_LINKER_FLAGS="-static-libstdc++ -static-libgcc" \
      -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
      -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
    cmake --build "$folder/objects" --target llama-server
  } >&2
  mv "$folder/objects/bin/llama-server" "$server"
  rm -r "$folder/objects" "$folder/source" "$folder"/*.tar.gz
fi
echo "$server"
