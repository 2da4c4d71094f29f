#!/bin/bash
# A small Slurm cluster with accounting, set up as docs/slurm.md says. node1 is also its controller.
# shellcheck disable=SC2154
set -e
# shellcheck source=/dev/null
. /run/vm-shell

install_package
# As the packages' own scripts would.
for program in /usr/sbin/slurm*-wlm; do ln -sf "$program" "${program%-wlm}"; done
in_memory /var/spool/cron/crontabs /var/spool/slurm /var/lib/munge /var/lib/mysql /home
for name in ann:2001 bob:2002 sshd:2003; do
  echo "${name%:*}:*:${name#*:}:${name#*:}::/home/${name%:*}:/bin/bash" >>/etc/passwd
  echo "${name%:*}:x:${name#*:}:" >>/etc/group
  install -d -o "${name#*:}" -g "${name#*:}" "/home/${name%:*}"
done

mkdir -p /etc/slurm /etc/munge /run/munge /run/sshd /run/mysqld /sys/fs/cgroup/system.slice
mkdir /var/spool/slurm/node
echo +cpu +cpuset +memory | tee /sys/fs/cgroup/{,system.slice/}cgroup.subtree_control
cp "$examples"/slurm/{plugstack,slurm,cgroup}.conf /etc/slurm
sed -i "1i required $files/standin_pyxis.so" /etc/slurm/plugstack.conf
echo IgnoreSystemd=yes >>/etc/slurm/cgroup.conf
cat >>/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/var/spool/slurm/controller
SlurmdSpoolDir=/var/spool/slurm/node
SlurmdLogFile=/run/log/slurmd.log
SlurmdParameters=config_overrides
AccountingStorageType=accounting_storage/slurmdbd
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
LaunchParameters=use_interactive_step
AuthInfo=cred_expire=30
MessageTimeout=60
GetEnvTimeout=60
KillWait=5
GresTypes=nic
NodeName=node[1-2] CPUs=8 Gres=nic:1
PartitionName=main Nodes=ALL Default=YES
PartitionName=short Nodes=ALL
END
# rxe0 is no GRES, so all jobs share it.
echo 'Name=nic File=/dev/infiniband/uverbs1' >/etc/slurm/gres.conf

echo 'account required pam_slurm_adopt.so action_adopt_failure=deny' >>/etc/pam.d/sshd
for file in /etc/pam.d/{sshd,su-l,cron,atd,systemd-user} /usr/lib/pam.d/systemd-user; do
  [ ! -e "$file" ] || cat "$examples/slurm/pam.conf" >>"$file"
done

(umask 077 && printf '%064d' 0 >/etc/munge/munge.key)
daemon munge munged --foreground --force --log-file=/run/log/munged
if [ "$HOSTNAME" = node1 ]; then
  options=(--no-defaults --user=root --datadir=/var/lib/mysql --innodb-{buffer-pool,log-file}-size=32M)
  mariadb-install-db "${options[@]}" --skip-test-db --skip-name-resolve >/run/log/mariadb
  daemon mariadb mariadbd "${options[@]}" --skip-grant-tables --bind-address=127.0.0.1
  (umask 077 && printf '%s\n' DbdHost=localhost SlurmUser=root StorageHost=127.0.0.1 \
    StorageType=accounting_storage/mysql StorageUser=root >/etc/slurm/slurmdbd.conf)
  until ss -ltn | grep -q :3306; do sleep 1; done
  daemon slurmdbd slurmdbd -D
  until ss -ltn | grep -q :6819; do sleep 1; done
  sacctmgr -i add cluster test
  sacctmgr -i add qos low
  sacctmgr -i add account physics,biology
  sacctmgr -i add user ann account=physics qos=normal,low defaultqos=normal
  sacctmgr -i add user bob account=biology
  daemon slurmctld slurmctld -D
  ssh-keygen -q -t ed25519 -N '' -f /run/key
  printf '%s\n' 'HostKey /run/key' 'UsePAM yes' 'AuthorizedKeysFile /run/key.pub' 'StrictModes no' \
    'ListenAddress 192.0.2.1' 'KbdInteractiveAuthentication no' >/run/sshd.conf
  daemon sshd /usr/sbin/sshd -De -f /run/sshd.conf
fi
daemon slurmd slurmd -D
daemon giver "$files/escapee" give /run/giver
