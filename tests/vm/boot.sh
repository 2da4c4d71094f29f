#!/bin/bash
# Sets the guest's devices up, and serves commands. The guest powers off when this ends.
set -e
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
trap 'echo o >/proc/sysrq-trigger; sleep 10' EXIT

mount -o remount,noexec,nodev /run # as on Debian
name=node${node_number:?}
[ "$node_number" != 0 ] || name=localhost node_number=1
echo "$name" >/proc/sys/kernel/hostname
ip link set lo up
[ ! -e /sys/class/net/eth0 ] || ip link set eth0 name rd0
number=0
for network in 192.0.2 198.51.100; do
  [ -e /sys/class/net/rd$number ] || ip link add rd$number type dummy
  ip address add "$network.$node_number/24" dev rd$number
  # The tests take GID 1 to be the IPv4 address. A link-local address that becomes ready while the
  # device is registered would get that index.
  echo 1 >/proc/sys/net/ipv6/conf/rd$number/disable_ipv6
  ip link set rd$number up
  rdma link add rxe$number type rxe netdev rd$number
  echo 0 >/proc/sys/net/ipv6/conf/rd$number/disable_ipv6
  number=$((number + 1))
done
find /sys/devices/system/cpu -maxdepth 2 -path '*/cpu[0-9]*/online' -exec sh -c 'echo 1 >$0' {} ';'
mkdir -p /run/kernel/lib/modules
if [ -n "${has_disk-}" ]; then
  mount --bind /usr/lib/modules /run/kernel/lib/modules
  udevadm settle --timeout=600
  unset INVOCATION_ID JOURNAL_STREAM # commands are run as from a login, and not as a service's
else
  # Not in the usual place, from which the kernel would load modules that a test has taken away.
  mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro modules /run/kernel/lib/modules
  # As udev does.
  chmod 666 /dev/infiniband/*
  mkdir /dev/char
  for node in /dev/infiniband/*; do ln -s "..${node#/dev}" "/dev/char/$(stat -c %Hr:%Lr "$node")"; done
  # Each open of a host's file is a trip to QEMU. A touch copies those that every test opens to memory.
  touch -c /etc/ld.so.cache /etc/libibverbs.d/* /lib64/ld-linux-*.so.* /bin/{sh,true,rdma} \
    /usr/lib/*/{libc,libm,libstdc++,libgcc_s,libibverbs,librdmacm,libnl-3,libnl-route-3}.so.? \
    /usr/lib/*/libibverbs/*
fi
ulimit -l unlimited
ulimit -n 65536

/usr/bin/python3 -I -S /run/vm/agent.py "${idle_seconds:?}"
