#!/usr/bin/env bash
# Usage: install.sh GROUP...
# (build, deb, test, gpu, aarch64, lint, fuzz, bench, mpi, fashion, language, speech, venv)
# Installs the system packages that each group lacks with apt, or names them where there is no apt.
set -euo pipefail

missing=()

# need PACKAGE PROBE...: the package is missing if the probe fails.
need() {
    "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

has_header() {
    echo "#include <$1>" | "${CC:-cc}" -E -
}

has_library() {
    /sbin/ldconfig -p | grep -F "$1"
}

for group in "$@"; do
    case $group in
    build)
        need gcc command -v "${CC:-cc}"
        need libc6-dev has_header stdio.h
        need cmake command -v cmake
        need pkg-config command -v pkg-config
        need libzip-dev pkg-config --exists libzip
        need zlib1g-dev pkg-config --exists zlib
        need libjpeg-dev pkg-config --exists libjpeg
        need libpng-dev pkg-config --exists libpng
        need libwebp-dev pkg-config --exists libwebpdemux
        need libtiff-dev pkg-config --exists libtiff-4
        need libgif-dev pkg-config --exists libgif
        need libstb-dev pkg-config --exists stb
        need libutf8proc-dev pkg-config --exists libutf8proc
        need libmd-dev pkg-config --exists libmd
        need libdlpack-dev has_header dlpack/dlpack.h
        ;;
    test)
        need libcmocka-dev pkg-config --exists cmocka
        need g++ command -v c++
        need groff-base command -v groff
        need zsh command -v zsh
        ;;
    deb)
        need dpkg-dev command -v dpkg-shlibdeps
        need file command -v file
        ;;
    aarch64)
        need clang command -v clang
        need qemu-user command -v qemu-aarch64
        need gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
        need libc6-dev-arm64-cross aarch64-linux-gnu-gcc -E -include stdio.h -x c /dev/null
        ;;
    gpu)
        need clang command -v clang
        need ocl-icd-libopencl1 has_library libOpenCL.so.1
        need pocl-opencl-icd test -e /etc/OpenCL/vendors/pocl.icd
        need opencl-c-headers test -e /usr/include/CL/cl.h
        need oclgrind command -v oclgrind
        need llvm-19 command -v llvm-objdump-19
        trap '[ $? != 0 ] || "$(dirname "$0")/gpu_toolchains.sh"' EXIT
        ;;
    lint)
        need clang-format-14 command -v clang-format-14 clang-format
        need clang-tidy-14 command -v clang-tidy-14 clang-tidy
        ;;
    fuzz)
        need clang command -v clang
        need libclang-rt-dev sh -c 'ls "$(clang -print-runtime-dir)"/libclang_rt.fuzzer*'
        need llvm command -v llvm-symbolizer
        ;;
    bench)
        need g++ command -v g++ # for Inductor
        need time test -x /usr/bin/time
        ;;
    mpi)
        need libopenmpi-dev command -v mpicc
        need openmpi-bin command -v mpirun
        ;;
    fashion)
        need dataset-fashion-mnist test -d /usr/share/datasets/fashion-mnist
        ;;
    language)
        need fortunes-min test -e /usr/share/games/fortunes/literature
        ;;
    speech)
        need pocketsphinx-testdata test -d /usr/share/pocketsphinx/test/data/librivox
        ;;
    venv)
        need python3-venv python3 -c 'import ensurepip'
        need python3-dev command -v python3-config
        ;;
    *)
        echo "install.sh: unknown group '$group'" >&2
        exit 2
        ;;
    esac
done
[ ${#missing[@]} -gt 0 ] || exit 0

sudo=()
[ "$(id -u)" = 0 ] || sudo=(sudo)
if ! command -v apt-get >/dev/null || ! "${sudo[@]}" true; then
    echo "Install these (the names are Debian's), then try again: ${missing[*]}" >&2
    exit 1
fi

exec 9<"$0"
flock 9 # apt would fail rather than wait for another run of this script
echo "Installing ${missing[*]}" >&2
"${sudo[@]}" apt-get update -qq >&2
for index in "${!missing[@]}"; do
    # LLVM 14 is the version that the sources are checked with; newer releases no longer have it.
    # Nor need they have LLVM 19, whose disassembler knows gfx942.
    package=${missing[index]}
    if [[ $package == *-1[49] && -z $(apt-cache madison "$package") ]]; then
        missing[index]=${package%-1?}
    fi
done
"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
