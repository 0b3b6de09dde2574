# Makes the private namespaces fit for kubelet, and starts containerd. Other scripts source it.
[ "$(tr '\0' '\n' </proc/1/environ | grep ^container=)" = container=hostler-interop ]

ip link set lo up
echo 127.0.0.1 localhost node >/etc/hosts
echo nameserver 127.0.0.1 >/etc/resolv.conf
# As systemd leaves them. They were made private first, so nothing is shared with the machine.
mount --make-rshared /

# kubelet insists on the kernel's log and on these settings, which belong to the machine.
ln -s null /dev/kmsg
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp)
    echo "${setting#*=}" >"$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done

start() {
    "$@" >>"/var/log/$1" 2>&1 &
    echo $! >"/run/$1.pid"
}
start containerd --config containerd.toml
