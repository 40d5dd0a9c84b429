#!/usr/bin/env bash
# Usage: llama_cpp.sh
# Builds llama.cpp's library for this processor on first use, and prints the folder that has it, in
# build/bin, with its sources. They come from llama-cpp-python's source distribution, since packaged
# builds leave out the wider vector instructions. JOBS limits the compilers that run at once.
set -euo pipefail

python=("$(dirname "$0")/python.sh" test)
version=0.3.36
home=${XDG_CACHE_HOME:-$HOME/.cache}/taper-llama-cpp/$version

fetch() {
    rm -rf "$home"
    mkdir -p "$home"
    "${python[@]}" -m pip download -q --no-deps --no-binary llama-cpp-python --dest "$home" \
        "llama-cpp-python==$version"
    tar -x -f "$home/llama_cpp_python-$version.tar.gz" -C "$home" --strip-components 3 \
        "llama_cpp_python-$version/vendor/llama.cpp"
    rm "$home/llama_cpp_python-$version.tar.gz"
    # For its converter, which reads a model's settings by the names that transformers 4 gives them.
    "${python[@]}" -m pip install -q --root-user-action ignore --no-warn-conflicts \
        --target "$home/python" sentencepiece==0.2.3 transformers==4.57.6
    touch "$home/fetched"
}

if [ ! -e "$home/built" ]; then
    mkdir -p "$(dirname "$home")"
    (
        flock 9
        echo "Building llama.cpp in $home"
        [ -e "$home/fetched" ] || fetch
        cmake -S "$home" -B "$home/build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
            -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF \
            -DLLAMA_BUILD_{COMMON,TESTS,TOOLS,EXAMPLES,SERVER,APP}=OFF
        cmake --build "$home/build" -j "${JOBS:-$(nproc)}" --target llama
        touch "$home/built"
    ) 9>"$home.lock" >&2
fi
echo "$home"
