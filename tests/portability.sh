#!/usr/bin/env bash
# portability.sh FOLDER: checks, from a clone of what is committed, the builds that take too long
# for every test run.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$1
rm -rf "$work"
mkdir -p "$work"
cd "$work"
git clone -q "file://$root" clone

make_in() {
  cmake -S clone -B "$1" -DBUILD_TESTING=OFF "${@:2}" >/dev/null
  cmake --build "$1" --parallel "$(nproc)" >"$1.log" || { tail -n 40 "$1.log"; exit 1; }
}
in_guest() { python3 "$root/tests/vm/guest.py" run "$@"; }

echo "A clone, installed under a prefix, runs perftest"
make_in native
cmake --install native --prefix "$work/prefix" >/dev/null
rm -rf native
# shellcheck disable=SC2016
in_guest env "LD_PRELOAD=$work/prefix/lib/librdmashim.so" sh -ec \
  'grep -q "Seccomp:.2" /proc/self/status; run="ib_write_bw -x 1 -F -n 20"; $run & sleep 3; $run 127.0.0.1; wait $!' |
  tail -n 3

echo "The shim confines a program and its deep-bound plug-in on glibc 2.28"
micromamba create -qy -p "$work/conda" -c conda-forge sysroot_linux-64=2.28 >/dev/null
old=$work/conda/x86_64-conda-linux-gnu/sysroot
cat >old.c <<'END'
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <stdio.h>
#include <sys/stat.h>
int Opens(void) { return open("/dev/infiniband/uverbs0", O_RDWR) >= 0; }
int main(void) {
  struct stat status;
  int (*deep)(void) = dlsym(dlopen("./deep.so", RTLD_NOW | RTLD_DEEPBIND), "Opens");
  const int opens = Opens() && deep();
  const int hidden = stat("/sys/class/infiniband/rxe1", &status) != 0;
  printf("glibc %s: rxe0 opens %d, rxe1 hidden %d\n", gnu_get_libc_version(), opens, hidden);
  return !(opens && hidden);
}
END
old_cc=(cc --sysroot="$old" -B"$old/usr/lib64" -L"$old/usr/lib64" -isystem "$old/usr/include" old.c)
"${old_cc[@]}" -lpthread -ldl -o old
"${old_cc[@]}" -lpthread -ldl -shared -fPIC -o deep.so
in_guest prefix/bin/rdmashim run --device rxe0 -- \
  "$old/lib64/ld-linux-x86-64.so.2" --library-path "$old/lib64" ./old

echo "It builds for arm64"
# apt keeps these lists to itself, so the system gains no foreign architecture.
mkdir -p apt/lists/partial
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$work/apt"
  -o Dir::State::status=/dev/null -o "Dir::Cache=$work/apt" -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" download libabsl-dev libseccomp-dev libncurses-dev libpam0g-dev libpam0g \
  libmsgpack-cxx-dev
for package in *.deb; do dpkg-deb -x "$package" arm; done
# The package's link is absolute, and so leads out of this tree.
ln -sfr arm/lib/aarch64-linux-gnu/libpam.so.0 arm/usr/lib/aarch64-linux-gnu/libpam.so
export PKG_CONFIG_SYSROOT_DIR=$work/arm PKG_CONFIG_LIBDIR=$work/arm/usr/lib/aarch64-linux-gnu/pkgconfig
export PKG_CONFIG_ALLOW_SYSTEM_LIBS=1
make_in arm64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DRDMASHIM_WERROR=ON \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
qemu-aarch64 -L /usr/aarch64-linux-gnu arm64/rdmashim --version
