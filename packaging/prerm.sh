#!/bin/sh
# Before the package's files are deleted. rpm passes the number of its versions that will be left.
set -e
case $1 in remove | 0) ;; *) exit 0 ;; esac
/usr/lib/rdmashim/removal begin

# Only now, as the removal may have been refused. It does no harm to stop a unit that is not there.
[ ! -d /run/systemd/system ] || systemctl stop rdmashim-agent.service 2>/dev/null || true
rm -rf /run/rdmashim-agent
