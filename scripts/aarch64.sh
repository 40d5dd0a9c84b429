#!/usr/bin/env bash
# Usage: aarch64.sh [TARGET...]
# Cross-builds taper and its C tests in build/aarch64. There, `emulate PROGRAM` runs one under QEMU,
# and `taper-emulated` is the command. Debian's arm64 libraries are unpacked into a folder of their
# own, so that nothing of this system's changes.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh build aarch64

packages=(libzip-dev zlib1g-dev libjpeg-dev libpng-dev libwebp-dev libtiff-dev libgif-dev libstb-dev
    libutf8proc-dev libmd-dev libcmocka-dev)
root=${XDG_CACHE_HOME:-$HOME/.cache}/taper-aarch64
libraries=$root/usr/lib/aarch64-linux-gnu:$root/lib/aarch64-linux-gnu

fetch_libraries() {
    local state=$root.partial
    rm -rf "$state"
    mkdir -p "$state"/{lists/partial,archives/partial,root}
    touch "$state/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o "Dir::State::lists=$state/lists" -o "Dir::State::status=$state/status"
        -o "Dir::Cache=$state" -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
        -o APT::Get::List-Cleanup=0)
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends "${packages[@]}"
    for package in "$state"/archives/*.deb; do
        case $(basename "$package") in
        libc6* | libc-dev* | libgcc* | linux-libc*) ;; # the cross compiler has its own
        *) dpkg-deb -x "$package" "$state/root" ;;
        esac
    done
    find "$state/root" -type l -lname '/*' | while read -r link; do
        ln -sfn "$root$(readlink "$link")" "$link"
    done
    echo "${packages[*]}" >"$state/root/packages"
    rm -rf "$root"
    mv "$state/root" "$root"
    rm -rf "$state"
}
[ "$(cat "$root/packages" 2>/dev/null)" = "${packages[*]}" ] || fetch_libraries

# The emulated taper finds cross tools under the names that native ones would have.
tools=$PWD/build/aarch64/tools
mkdir -p "$tools"
wrap() {
    printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$tools/$1"
    chmod +x "$tools/$1"
}
wrap cc aarch64-linux-gnu-gcc
wrap ar aarch64-linux-gnu-ar
wrap objcopy aarch64-linux-gnu-objcopy
wrap clang "$(command -v clang) --target=aarch64-linux-gnu"
cat >build/aarch64/emulate <<END
#!/bin/sh
export PATH="$tools:\$PATH"
unset CC
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$libraries" "\$@"
END
cat >build/aarch64/taper-emulated <<END
#!/bin/sh
exec "$PWD/build/aarch64/emulate" "$PWD/build/aarch64/taper" "\$@"
END
chmod +x build/aarch64/emulate build/aarch64/taper-emulated

PKG_CONFIG_SYSROOT_DIR=$root \
    PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig:$root/usr/share/pkgconfig \
    cmake -S . -B build/aarch64 --log-level=WARNING -DTAPER_TESTS=ON -DTAPER_WERROR=ON \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_LIBRARY_PATH="${libraries//:/;}" \
    -DCMAKE_C_FLAGS="-isystem $root/usr/include -isystem $root/usr/include/aarch64-linux-gnu" \
    -DCMAKE_EXE_LINKER_FLAGS="-Wl,-rpath-link,$libraries" \
    -DCMAKE_CROSSCOMPILING_EMULATOR="$PWD/build/aarch64/emulate"
cmake --build build/aarch64 -j "${JOBS:-$(nproc)}" --target "${@:-taper}"
