# Starts slurmd. $0 is the cgroup that it may use, in v1's devices and freezer. $1, if there is
# one, is its cgroup in v2.
set -eu
[ $# = 0 ] || echo $$ >"/sys/fs/cgroup/$1/cgroup.procs"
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
