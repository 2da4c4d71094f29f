#!/bin/busybox sh
# The guest's first process: lays a writable layer over the host's files, and moves into them.
# shellcheck shell=dash
set -e
/bin/busybox --install -s /bin
for module in /modules/*.ko; do insmod "$module"; done

mkdir /host /extra /layer /new /sys
mount -t sysfs sysfs /sys
shared=trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose
mount -t 9p -o $shared root /host
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
lower=/host
if grep -q extra /sys/bus/virtio/devices/*/mount_tag; then
  mount -t 9p -o $shared extra /extra
  lower=/extra:/host
fi
mount -t overlay -o lowerdir=$lower,upperdir=/layer/upper,workdir=/layer/work overlay /new

mount -t proc proc /new/proc
mount -o move /sys /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs -o mode=755 tmpfs /new/run
mkdir /new/dev/shm /new/dev/pts /new/run/vm /new/run/standin
mount -t tmpfs tmpfs /new/dev/shm
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
mount -t 9p -o $shared vm /new/run/vm
mount -t 9p -o $shared standin /new/run/standin
exec switch_root /new /bin/bash /run/vm/boot.sh
