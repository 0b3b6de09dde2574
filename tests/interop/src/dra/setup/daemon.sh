# The daemon's command in its pod. Each node has its own hardware, and a new id for each boot.
set -eu
mount --bind /host/run/boot-id /proc/sys/kernel/random/boot_id
exec hostler "$@" --state-dir=/var/lib/hostler $(cat /host/run/hardware)
