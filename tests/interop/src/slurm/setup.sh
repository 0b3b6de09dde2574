# Gives the suite's guest its users, a cgroup for slurmd, and a probe for jobs.
set -eu
useradd alice
useradd bob
mkdir -m 777 /run/out
mkdir -p /sys/fs/cgroup/system.slice/slurmd.service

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
