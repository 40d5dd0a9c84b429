#!/usr/bin/env bash
# Packs what is in build/ as the .deb, and has its command and its library run a model. The package
# is unpacked in a temporary folder, unless TAPER_TEST_INSTALL is set: then apt installs it on this
# system, and it is removed again whatever happens.
set -euo pipefail
cd "$(dirname "$0")/.."

demo=examples/fashion
work=$(mktemp -d)
undo=(true)
trap '"${undo[@]}" >/dev/null; rm -rf "$work"' EXIT
export TAPER_CACHE=$work/cache

fail() {
    echo "test_deb.sh: $*" >&2
    exit 1
}

# Removing the package would take any file that it had replaced, and another header or library
# might be found in place of its own.
require_no_other_taper() {
    local refusal="so the package is not installed; unset TAPER_TEST_INSTALL to unpack it instead"
    ! pkg-config --exists taper || fail "pkg-config finds a taper already, $refusal"
    while read -r file; do
        [ ! -e "/$file" ] || fail "/$file exists already, $refusal"
    done < <(find "$work/root" ! -type d -printf '%P\n')
}

(cd build && umask 022 && cpack -B "$work/packed" >/dev/null)
deb=$(echo "$work"/packed/taper_*.deb)
dpkg-deb --extract "$deb" "$work/root"

if [ -n "${TAPER_TEST_INSTALL:-}" ]; then
    require_no_other_taper
    sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo --non-interactive)
    undo=("${sudo[@]}" dpkg --purge taper)
    chmod a+rx "$work" # apt reads the file as a user of its own
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends --no-remove "$deb" >/dev/null
    prefix=/usr
else
    prefix=$work/root/usr
    export PKG_CONFIG_PATH=$prefix/lib/pkgconfig LD_RUN_PATH=$prefix/lib
fi

# The other tests hold what is in build/ to PyTorch's results, so here it is the oracle.
classify=(run "$demo/model.pt2" "$demo"/*.png --mean 0 --std 1 --top 3 --quiet)
"$prefix/bin/taper" "${classify[@]}" >"$work/packaged.txt"
build/taper "${classify[@]}" >"$work/built.txt"

read -ra flags < <(pkg-config --cflags --libs taper)
cc examples/run.c -o "$work/packaged" "${flags[@]}"
cc examples/run.c -o "$work/built" -Iinclude -Lbuild -ltaper -Wl,-rpath,"$PWD/build"
for program in packaged built; do
    "$work/$program" "$demo/model.pt2" >>"$work/$program.txt"
done
diff "$work/built.txt" "$work/packaged.txt" || fail "the package's results differ from the build's"
echo "$(basename "$deb") works from $prefix"
