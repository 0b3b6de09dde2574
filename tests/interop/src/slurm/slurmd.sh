# Starts slurmd. $0 is the cgroup that it may use, in v1's devices and freezer.
set -eu
echo $$ >/sys/fs/cgroup/system.slice/slurmd.service/cgroup.procs
for controller in devices freezer; do
    mkdir -p /run/$controller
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
