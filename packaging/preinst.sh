#!/bin/sh
# Before the package's files are unpacked. dpkg passes a word, and rpm a count.
set -e
[ "$1" != abort-upgrade ] || exit 0

# The upgrade would delete a module that logins or slurmd need, or leave its placeholder in use.
lacking="@missing_modules@"
for module in $lacking; do
  [ -e "/usr/lib/rdmashim/$module" ] || continue
  echo "rdmashim: this host has /usr/lib/rdmashim/$module, and the package was built without it;" \
    "build it with Slurm's and PAM's headers, or first remove rdmashim and the lines that name it" >&2
  exit 1
done
lacks_agent="@lacks_agent@"
if [ -n "$lacks_agent" ] && [ -e /usr/bin/rdmashim-agent ] && [ -e /etc/rdmashim/agent.key ]; then
  echo "rdmashim: this host uses rdmashim-agent, and the package was built without it;" \
    "build it with Asio and OpenSSL 3" >&2
  exit 1
fi

# A sandbox is served to its end by the build that began it, so a copy of the outgoing one is kept.
# The commands find it by these links, and so does each Slurm job that has no link yet. postinst
# deletes the copy if nothing needs it.
[ -e /usr/bin/rdmashim ] || exit 0
umask 022
[ -d /run/rdmashim ] || mkdir -m 711 /run/rdmashim
mkdir -p /var/lib/rdmashim/builds
chmod 755 /var/lib/rdmashim /var/lib/rdmashim/builds
outgoing=$(mktemp -u /var/lib/rdmashim/builds/outgoing-XXXXXX)
ln -sfT "$outgoing" /run/rdmashim/build-of-upgrade
mkdir "$outgoing"
for file in /usr/bin/rdmashim /usr/lib/rdmashim/*.so /usr/lib/librdmashim.so \
  /usr/lib64/librdmashim.so /usr/lib/*-linux-gnu/librdmashim.so; do
  [ ! -e "$file" ] || cp -p "$file" "$outgoing"
done
for job in /run/rdmashim/job-*; do
  [ ! -d "$job" ] || ln -sT "$outgoing" "/run/rdmashim/build-of-${job##*/}" 2>/dev/null || true
done
