# Prepares a guest for Slurm: its address, its users, munge, and a probe for jobs.
set -eu
hostname node
ip link set lo up
# Slurm finds no address on a machine that has only 127.0.0.1.
ip address add 10.99.0.1/32 dev lo
echo '10.99.0.1 node' >/etc/hosts
useradd alice
useradd bob
mkdir -p /etc/slurm /etc/munge /run/munge /var/lib/munge /var/log/munge /var/lib/slurmd
mkdir -m 777 /run/out
mkdir -p /sys/fs/cgroup/system.slice/slurmd.service
printf 'CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n' >/etc/slurm/cgroup.conf

# Each finds out from its name what it is, and only an installation would link them.
for daemon in slurmctld slurmd slurmstepd; do
    ln -s /usr/sbin/$daemon-wlm /usr/local/bin/$daemon
done
mungekey --create --force
munged

# /run/nodes has a line for each device, with its name and its nodes.
cat >/usr/local/bin/probe <<'END'
#!/bin/sh
while read -r name nodes; do
    for node in $nodes; do
        case $( (: <"$node") 2>&1) in *"not permitted"*) continue 2 ;; esac
    done
    opens="${opens:+$opens,}$name"
done </run/nodes
echo "opens=$opens cuda=$CUDA_VISIBLE_DEVICES"
END
chmod 755 /usr/local/bin/probe
