# Starts Slurm in a guest. $0 is the cgroup that it may use, in v1's devices and freezer.
set -eu
hostname node
ip link set lo up
# Slurm finds no address on a machine that has only 127.0.0.1.
ip address add 10.99.0.1/32 dev lo
echo '10.99.0.1 node' >/etc/hosts
for minor in 0 1 2 3 4 5 6 7; do
    mknod -m 666 /dev/nvidia$minor c 63 $minor
done

mkdir -p /etc/slurm /etc/munge /run/munge /var/lib/munge /var/log/munge /var/lib/slurmd
cat >/etc/slurm/slurm.conf <<END
ClusterName=bench
SlurmUser=root
SlurmctldHost=node
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
SlurmctldLogFile=/var/log/slurmctld
SlurmdLogFile=/var/log/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
# By default, Slurm lets up to three seconds pass before it starts the next batch job.
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
NodeName=node CPUs=8 Gres=gpu:8
PartitionName=all Nodes=node Default=YES
END
echo 'Name=gpu File=/dev/nvidia[0-7]' >/etc/slurm/gres.conf
printf 'CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n' >/etc/slurm/cgroup.conf

# Each finds out from its name what it is, and only an installation would link them.
for daemon in slurmctld slurmd slurmstepd; do
    ln -s /usr/sbin/$daemon-wlm /usr/local/bin/$daemon
done
mungekey --create --force
munged
slurmctld

for controller in devices freezer; do
    mkdir /run/$controller
    mount -t cgroup -o $controller cgroup /run/$controller
    echo $$ >"/run/$controller/$0/cgroup.procs"
    umount /run/$controller
done
# In a cgroup namespace of its own, that cgroup is all that it sees.
exec unshare --cgroup --mount sh -euc '
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in devices freezer; do
        mkdir /sys/fs/cgroup/$controller
        mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
    done
    exec slurmd -d /usr/local/bin/slurmstepd'
