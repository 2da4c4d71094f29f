#!/bin/bash
# nvme_over_rdma.sh up|down: the kernel's NVMe over RDMA in a guest, as both target and host on
# 192.0.2.1. `up` prints the block device, whose 4 MiB are those of /run/nvme-disk.
# After `down`, rxe0 keeps four CQs in the kernel's pool.
set -eu
name=nqn.2014-08.org.example:rdmashim
config=/sys/kernel/config/nvmet
subsystem=$config/subsystems/$name
port=$config/ports/1

controllers() { grep -lsx $name /sys/class/nvme/*/subsysnqn | xargs -r dirname; }

up() {
  modprobe -d /run/kernel -a nvme-rdma nvmet-rdma
  [ -d $config ] || mount -t configfs configfs /sys/kernel/config
  truncate -s 4M /run/nvme-disk
  mkdir $subsystem $subsystem/namespaces/1 $port
  echo 1 >$subsystem/attr_allow_any_host
  echo 1 >$subsystem/namespaces/1/buffered_io # tmpfs may have no direct I/O
  echo /run/nvme-disk >$subsystem/namespaces/1/device_path
  echo 1 >$subsystem/namespaces/1/enable
  for setting in trtype=rdma adrfam=ipv4 traddr=192.0.2.1 trsvcid=4420; do
    echo "${setting#*=}" >"$port/addr_${setting%=*}"
  done
  ln -s $subsystem $port/subsystems
  # With no keep-alive, which a guest that is starved of CPU would miss.
  echo "transport=rdma,traddr=192.0.2.1,trsvcid=4420,nqn=$name,nr_io_queues=1,queue_size=16,\
keep_alive_tmo=0" >/dev/nvme-fabrics
  disk=/dev/$(basename "$(controllers)")n1
  for _ in {1..600}; do
    [ ! -b "$disk" ] || { echo "$disk" && return; }
    sleep 0.1
  done
  echo "nvme_over_rdma.sh: $disk has not appeared; see dmesg" >&2
  return 1
}

down() {
  for controller in $(controllers); do echo 1 >"$controller/delete_controller"; done
  rm -f $port/subsystems/$name /run/nvme-disk
  for folder in $port $subsystem/namespaces/1 $subsystem; do
    [ ! -d "$folder" ] || rmdir "$folder"
  done
  for module in nvme_rdma nvmet_rdma; do
    [ ! -d /sys/module/$module ] || rmmod $module
  done
}

case ${1-} in
  up | down) "$1" ;;
  *) echo "usage: nvme_over_rdma.sh up|down" >&2 && exit 2 ;;
esac
