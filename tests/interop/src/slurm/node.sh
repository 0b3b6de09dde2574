# Prepares a guest for Slurm: its address, its folders and munge.
set -eu
hostname node
ip link set lo up
# Slurm finds no address on a machine that has only 127.0.0.1.
ip address add 10.99.0.1/32 dev lo
echo '10.99.0.1 node' >/etc/hosts
mkdir -p /etc/slurm /etc/munge /run/munge /var/lib/munge /var/log/munge /var/lib/slurmd
printf 'CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n' >/etc/slurm/cgroup.conf

# Each finds out from its name what it is, and only an installation would link them.
for daemon in slurmctld slurmd slurmstepd; do
    ln -s /usr/sbin/$daemon-wlm /usr/local/bin/$daemon
done
mungekey --create --force
munged
