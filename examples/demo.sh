#!/usr/bin/env bash
# Runs perftest's RDMA write test under the shim on the first active port: once with the default
# policy, and once with a policy that forbids remote writes.
set -euo pipefail
library=${1:?usage: demo.sh PATH/librdmashim.so}

state=$(grep -l ACTIVE /sys/class/infiniband/*/ports/1/state | head -n 1)
port=${state%/state}
device=$(basename "${port%/ports/1}")
test=(ib_write_bw -d "$device" -F -n 200)
# On RoCE, use an IPv4 address of the port.
if gid=$(grep -ls '^0000:0000:0000:0000:0000:ffff:' "$port"/gids/* | tail -n 1) || [ -n "$gid" ]; then
  test+=(-x "$(basename "$gid")")
fi

work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server" 2>/dev/null; rm -r "$work"' EXIT

# The server's policy is always the default. Returns the client's status.
transfer() {
  local policy=$1 tcp_port=$2 status=0
  LD_PRELOAD=$library "${test[@]}" -p "$tcp_port" >"$work/server" 2>&1 &
  server=$!
  until ss -Hltn "sport = $tcp_port" | grep -q .; do
    kill -0 "$server" 2>/dev/null || { cat "$work/server"; server=; exit 1; }
    sleep 0.1
  done
  RDMASHIM_POLICY=$policy LD_PRELOAD=$library "${test[@]}" -p "$tcp_port" localhost || status=$?
  [ $status = 0 ] || kill "$server" 2>/dev/null || true
  wait "$server" || true
  server=
  return $status
}

echo "==> LD_PRELOAD=librdmashim.so ${test[*]}"
transfer "" 18515

echo
echo '==> The same, under a policy with remote_access = ["read"]'
printf '[rdma]\nremote_access = ["read"]\n' >"$work/read-only.toml"
if transfer "$work/read-only.toml" 18516 2>"$work/errors" >/dev/null; then
  echo "The transfer should have been refused." >&2
  exit 1
fi
grep '^rdmashim: refused' "$work/errors"
