# Each command in an engine's guests begins with these. The checks add a line that sets the variables.
# shellcheck shell=bash disable=SC2154

# daemon NAME COMMAND...: it outlives the command that starts it, and logs to /run/log/NAME.
daemon() {
  # -f returns before its child has left the process group, which is killed as the command ends.
  setsid -w setsid -f "${@:2}" >>"/run/log/$1" 2>&1 </dev/null
}

# Engines keep their state on file systems that an overlay cannot be.
in_memory() {
  for folder; do
    mkdir -p "$folder"
    mount -t tmpfs -o mode=755 tmpfs "$folder"
  done
}

# With a database of its own, as reading the system's takes minutes under emulation.
install_package() {
  mkdir -p /var/lib/node-dpkg # not in /run, where the package could not run its scripts
  dpkg --force-depends --admindir=/var/lib/node-dpkg --path-include='/usr/share/*' \
    -i "$files"/rdmashim_*.deb >/run/log/dpkg 2>&1
}

prepare_node() {
  mkdir /run/log
  mount --make-rshared /
  printf '%s\n' '127.0.0.1 localhost' '192.0.2.1 node1' '192.0.2.2 node2' >/etc/hosts
  : >/etc/resolv.conf
  for folder in "$files" "$here" "${conda:-/}"; do
    while [ "$folder" != / ]; do
      chmod o+rx "$folder"
      folder=$(dirname "$folder")
    done
  done
}
