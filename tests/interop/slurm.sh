#!/bin/bash
# A small Slurm cluster with accounting. node1 is also its controller. The arguments name one of
# these functions, and give its own.
# shellcheck disable=SC2154
set -e
# shellcheck source=/dev/null
. /run/vm-shell

pam_files() { ls /etc/pam.d/{sshd,su-l,cron,atd,systemd-user} 2>/dev/null || :; }
vendors_stack=/usr/lib/pam.d/systemd-user

# start UNIT COMMAND...: Debian's unit if there is a systemd, and otherwise the command.
start() { if has_systemd; then systemctl start "$1"; else daemon "$@"; fi; }

# restart DAEMON, for slurmd and slurmctld.
restart() {
  if has_systemd; then
    systemctl restart "$1"
    return
  fi
  pid=$(cat "/run/$1.pid")
  kill "$pid"
  while kill -0 "$pid" 2>/dev/null && ! grep -qs zombie "/proc/$pid/status"; do sleep 0.5; done
  daemon "$1" "$1" -D
}

# As a site has it that has never heard of rdmashim.
configure() {
  local slurm_user=slurm people=(ann:2001 bob:2002 cat:2004)
  if ! has_systemd; then
    # As the packages' own scripts would.
    for program in /usr/sbin/slurm*-wlm; do ln -sf "$program" "${program%-wlm}"; done
    slurm_user=root people+=(sshd:2003)
    mkdir -p /etc/slurm /etc/munge /run/munge /run/sshd /run/mysqld /sys/fs/cgroup/system.slice
    echo +cpu +cpuset +memory | tee /sys/fs/cgroup/{,system.slice/}cgroup.subtree_control
    echo IgnoreSystemd=yes >/etc/slurm/cgroup.conf
  fi
  in_memory /var/spool/cron/crontabs /var/spool/slurm /var/lib/munge /var/lib/mysql /home
  for name in "${people[@]}"; do
    echo "${name%:*}:*:${name#*:}:${name#*:}::/home/${name%:*}:/bin/bash" >>/etc/passwd
    echo "${name%:*}:x:${name#*:}:" >>/etc/group
    install -d -o "${name#*:}" -g "${name#*:}" "/home/${name%:*}"
  done
  install -d -o $slurm_user /var/spool/slurm/{node,controller}

  printf '%s\n' CgroupPlugin=cgroup/v2 ConstrainDevices=yes >>/etc/slurm/cgroup.conf
  echo "required $files/standin_pyxis.so" >/etc/slurm/plugstack.conf
  cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=$slurm_user
StateSaveLocation=/var/spool/slurm/controller
SlurmdSpoolDir=/var/spool/slurm/node
SlurmdLogFile=/run/log/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageEnforce=associations,qos
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2,bf_interval=2
LaunchParameters=use_interactive_step
AuthInfo=cred_expire=$((30 * patience))
MessageTimeout=60
GetEnvTimeout=60
KillWait=5
GresTypes=nic
NodeName=node[1-$nodes] CPUs=8 Gres=nic:1
PartitionName=main Nodes=ALL Default=YES
PartitionName=short Nodes=ALL
END
  # rxe0 is no GRES, so all jobs share it.
  echo 'Name=nic File=/dev/infiniband/uverbs1' >/etc/slurm/gres.conf
  # pam_systemd would move a login out of its job.
  sed -i 's/^@include common-session$/&-noninteractive/' /etc/pam.d/sshd
  echo 'account required pam_slurm_adopt.so action_adopt_failure=deny' >>/etc/pam.d/sshd
  (umask 077 && printf '%064d' 0 >/etc/munge/munge.key)
  install -m 600 -o $slurm_user /dev/stdin /etc/slurm/slurmdbd.conf <<END
DbdHost=localhost
SlurmUser=$slurm_user
StorageHost=127.0.0.1
StorageType=accounting_storage/mysql
StorageUser=root
END
}

# merge FILE...: each line of those examples takes the place of the site's line for its key.
merge() {
  for name; do
    grep '^[A-Z]' "$examples/slurm/$name" | while IFS='=' read -r key value; do
      if [ "$key" = SchedulerParameters ]; then
        sed -i "/^$key=/{/$value/!s/$/,$value/}" "/etc/slurm/$name"
      else
        sed -i "/^$key=/d" "/etc/slurm/$name"
        echo "$key=$value" >>"/etc/slurm/$name"
      fi
    done
  done
}

let_jobs_shrink() { sed -i s/,disable_job_shrink// /etc/slurm/slurm.conf; }

name_modules() {
  grep -v '^#' "$examples/slurm/plugstack.conf" >>/etc/slurm/plugstack.conf
  [ ! -e $vendors_stack ] || cp $vendors_stack /etc/pam.d
  for file in $(pam_files); do grep -v '^#' "$examples/slurm/pam.conf" >>"$file"; done
}

unname_modules() {
  # Not in place, so that a file is again just as it was.
  for file in /etc/slurm/plugstack.conf $(pam_files); do
    grep -v '_rdmashim\.so' "$file" >/run/edited
    cat /run/edited >"$file"
  done
  [ ! -e $vendors_stack ] || rm /etc/pam.d/systemd-user
}

await_port() {
  deadline=$((SECONDS + 120 * patience))
  until ss -ltn | grep -q ":$1 "; do
    [ $SECONDS -lt $deadline ] || { show_logs; return 1; }
    sleep 1
  done
}

start_controller() {
  options=(--user=root --datadir=/var/lib/mysql)
  small=(--innodb-{buffer-pool,log-file}-size=32M)
  open=(--skip-grant-tables --bind-address=127.0.0.1)
  if has_systemd; then
    printf '%s\n' '[mariadbd]' "${small[@]#--}" "${open[@]#--}" >/etc/mysql/mariadb.conf.d/99-test.cnf
  else
    mariadb-install-db --no-defaults "${options[@]}" "${small[@]}" --skip-test-db \
      --skip-name-resolve >/run/log/mariadb
  fi
  start mariadb mariadbd --no-defaults "${options[@]}" "${small[@]}" "${open[@]}"
  await_port 3306
  # With Debian 13's client library, slurmdbd dies after it has had to make this itself.
  mariadb --no-defaults -h 127.0.0.1 -e 'create database if not exists slurm_acct_db'
  start slurmdbd slurmdbd -D
  await_port 6819
  sacctmgr -i add cluster test
  sacctmgr -i add qos low
  sacctmgr -i add account physics,biology,chemistry
  sacctmgr -i add user ann account=physics qos=normal,low defaultqos=normal
  sacctmgr -i add user bob account=biology
  sacctmgr -i add user cat account=chemistry
  start slurmctld slurmctld -D
  ssh-keygen -q -t ed25519 -N '' -f /run/key
  printf '%s\n' 'HostKey /run/key' 'UsePAM yes' 'AuthorizedKeysFile /run/key.pub' 'StrictModes no' \
    'ListenAddress 192.0.2.1' 'KbdInteractiveAuthentication no' >/etc/ssh/sshd_config
  start ssh /usr/sbin/sshd -De
}

start_daemons() {
  start munge munged --foreground --force --log-file=/run/log/munged
  [ "$HOSTNAME" != node1 ] || start_controller
  start slurmd slurmd -D
  daemon giver "$files/escapee" give /run/giver
}

# Or starts it again. Without systemd, a loop stands in for the unit's Restart=.
start_agent() {
  settings=("RDMASHIM_AGENT_LISTEN=192.0.2.${HOSTNAME#node}" RDMASHIM_AGENT_METRICS=127.0.0.1)
  if has_systemd; then
    printf '%s\n' "${settings[@]}" >/etc/rdmashim/agent.env
    systemctl restart rdmashim-agent
  elif [ -e /run/agent.pid ]; then
    kill "$(cat /run/agent.pid)" || :
    sleep 1
  else
    # shellcheck disable=SC2016
    daemon agent env "${settings[@]}" \
      sh -c 'while :; do rdmashim-agent serve & echo $! >/run/agent.pid; wait; sleep 2; done'
  fi
  await_port 9478
}

"$@"
