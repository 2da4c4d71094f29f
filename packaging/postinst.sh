#!/bin/sh
# After an installation or an upgrade, and after a removal that was refused.
#
# There is no `systemctl daemon-reload`, as that can take the GPUs from running containers. systemd
# reads a new unit when it is first named. Triggers update the loader's cache, under rpm too.
set -e
had_guard=false
[ ! -e /sys/fs/cgroup/rdmashim-guard ] || had_guard=true
/usr/lib/rdmashim/removal undo

# Jobs that the outgoing build has begun since preinst need its copy too.
if outgoing=$(readlink /run/rdmashim/build-of-upgrade); then
  for job in /run/rdmashim/job-*; do
    [ ! -d "$job" ] || ln -sT "$outgoing" "/run/rdmashim/build-of-${job##*/}" 2>/dev/null || true
  done
  mv -T /run/rdmashim/build-of-upgrade "/run/rdmashim/build-of-upgrade-${outgoing##*-}"
fi

# The copy from this upgrade or an earlier one goes once it has neither a sandbox nor a job.
# A job has a link of its own, which its epilog removes.
serves_more_than_jobs() {
  for broker in $("$1" status --json 2>/dev/null | grep -o '"broker_pid": *[0-9]*' | cut -d: -f2); do
    grep -qs '^0::/rdmashim-job-' "/proc/$broker/cgroup" || return 0
  done
  return 1
}
for link in /run/rdmashim/build-of-upgrade-*; do
  serves_more_than_jobs "$link/rdmashim" || rm -f "$link"
done
for copy in /var/lib/rdmashim/builds/outgoing-*; do
  readlink /run/rdmashim/build-of-* | grep -qxF "$copy" || rm -rf "$copy"
done
rmdir /var/lib/rdmashim/builds /var/lib/rdmashim 2>/dev/null || true

# The guard and its watcher are still the outgoing build's. A fault in them is no reason to leave the
# package half installed.
case $1 in configure | [0-9]*) ;; *) exit 0 ;; esac
! $had_guard || /usr/bin/rdmashim package guard ||
  echo "rdmashim: the node's guard has a fault; mend it, and run 'rdmashim guard'" >&2

# A node that has the key refuses its jobs' connects while no agent runs, so this also starts one.
if [ -d /run/systemd/system ] && [ -e /etc/rdmashim/agent.key ] && [ -e /etc/rdmashim/agent.env ]; then
  systemctl --no-block restart rdmashim-agent.service ||
    echo "rdmashim: the agent was not restarted; see 'systemctl status rdmashim-agent'" >&2
fi
