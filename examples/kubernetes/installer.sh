#!/bin/sh
# What install.yaml runs on each node, whose root is at /host.
set -eu
etc=/host/etc/rdmashim
# The files that came from the ConfigMap. Others are left alone.
listed=$etc/.from-configmap
config=/host/etc/containerd/config.toml
# It is there until containerd has read its new file, so that a restart which fails is tried again.
unread=$config.unread

# By a rename, so that nobody sees half a file, and running containers keep the old one.
place() {
  cmp -s "$1" "$2" && return
  mkdir -p "${2%/*}"
  cp -Lp "$1" "${2%/*}/.new"
  mv "${2%/*}/.new" "$2"
  echo "wrote ${2#/host}"
}

# Fails for a key that nothing would read. A namespace's name is a lower-case DNS label.
file_of() {
  is() { printf '%s\n' "$1" | LC_ALL=C grep -Eqx "$2"; }
  if is "$1" 'policy\.toml|hosts|runtime|nvidia-driver-root'; then
    echo "$1"
  elif is "$1" 'namespace\.[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\.toml'; then
    echo "tenants/namespace/${1#*.}"
  else
    is "$1" 'policies\.[-_A-Za-z0-9][-_.A-Za-z0-9]{0,99}\.toml' && echo "policies/${1#*.}"
  fi
}

copy_config() {
  mkdir -p $etc
  : >/tmp/listed
  for file in /config/* /config/.[!.]*; do
    [ -e "$file" ] || continue
    key=${file##*/}
    if ! name=$(file_of "$key"); then
      # A misspelt key would leave its tenant without rules. Nothing is removed meanwhile.
      echo "the ConfigMap's key $key names no file; see install.yaml" >&2
      touch /tmp/misspelt
      continue
    fi
    place "$file" "$etc/$name"
    echo "$name" >>/tmp/listed
  done
  touch $listed
  if [ -e /tmp/misspelt ]; then
    sort -u $listed /tmp/listed -o /tmp/listed
  else
    sort $listed /tmp/listed /tmp/listed | uniq -u | while read -r name; do rm -fv "$etc/$name"; done
  fi
  place /tmp/listed $listed
}

register_runtime() {
  grep -qs rdmashim-runtime $config && return
  if [ -e $config ]; then cp $config /tmp/config; else echo 'version = 2' >/tmp/config; fi
  plugin=io.containerd.grpc.v1.cri
  grep -q '^version *= *[34]' /tmp/config && plugin=io.containerd.cri.v1.runtime
  systemd=false
  grep -q '^ *SystemdCgroup *= *true' /tmp/config && systemd=true
  runtimes="plugins.\"$plugin\".containerd.runtimes"
  # Naming one runtime drops the built-in one.
  grep -q 'containerd\.runtimes' /tmp/config ||
    printf '\n%s\n' "[$runtimes.runc]" 'runtime_type = "io.containerd.runc.v2"' >>/tmp/config
  cat >>/tmp/config <<END

[$runtimes.rdmashim]
runtime_type = "io.containerd.runc.v2"
pod_annotations = ["rdmashim*", "rdmashim*/*"]

[$runtimes.rdmashim.options]
BinaryName = "/usr/bin/rdmashim-runtime"
SystemdCgroup = $systemd
END
  # containerd must accept it before it replaces one that works.
  place /tmp/config $config.rdmashim
  chroot /host containerd --config ${config#/host}.rdmashim config dump | grep -q rdmashim-runtime
  touch $unread
  mv $config.rdmashim $config
}

export PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:$PATH"
# The rules come first, so that no pod starts without them.
copy_config
find /package/usr/lib /package/usr/bin -type f | while read -r file; do
  place "$file" "/host${file#/package}"
done
register_runtime
if [ -e $unread ]; then
  nsenter -t 1 -m systemctl restart containerd
  rm $unread
fi
while :; do
  if [ -e /tmp/misspelt ]; then rm -f /tmp/misspelt /tmp/installed; else touch /tmp/installed; fi
  sleep 10
  copy_config
done
