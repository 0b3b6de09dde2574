# Runs on the machine that starts the suite, with the guest's files as its root.
set -eu
cd /setup
umask 022

dpkg --install hostler.deb
cat >>/etc/hostler/hostler.toml <<'END'

# Outside the state folder, so that `hostler selftest` shares it.
cache-dir = "/var/cache/hostler"

[plugins.generic.settings]
gpus = { path = "/dev/dri/renderD*", resource = "example.com/gpu", class = "gpu" }
vfio = { path = "/dev/vfio/[0-9]*", resource = "example.com/vfio", class = "vfio" }
END
# These limits are times, and emulation makes a debug build many times slower.
for plugin in generic pcie rdma vfio topology fifo; do
    printf '\n[plugins.%s.limits]\ncpu-ms = 5000\nwall-ms = 60000\n' $plugin
done >>/etc/hostler/hostler.toml

# The files' permissions let both users open every device, so whatever is denied, Hostler denied.
for user in alice bob; do
    useradd --create-home --shell /bin/sh --groups video,render "$user"
    passwd --delete "$user"
    touch "/home/$user/.hushlogin"
done
# By default polkit lets every user turn on their own lingering.
cat >/etc/polkit-1/rules.d/10-linger.rules <<'END'
polkit.addRule(function (action, subject) {
    if (action.id == "org.freedesktop.login1.set-self-linger" && subject.user == "bob")
        return polkit.Result.NO;
});
END
install job nodes-of slow-to-end task vfio-register /usr/local/bin
echo guest >/etc/hostname

printf '%s\n' vfio_pci vfio_iommu_type1 >/etc/modules-load.d/vfio.conf
cat >/etc/udev/rules.d/90-vfio.rules <<'END'
SUBSYSTEM=="vfio|vfio-dev", GROUP="video", MODE="0660"
ACTION=="add|bind", SUBSYSTEM=="pci", DRIVER=="virtio-pci", ATTR{device}=="0x1044", \
    ATTR{driver_override}="vfio-pci", \
    RUN+="/bin/sh -c 'modprobe vfio_pci; echo %k >/sys%p/driver/unbind; echo %k >/sys/bus/pci/drivers_probe'"
END

cat >/etc/systemd/system/root-shell.service <<'END'
[Service]
Environment=PS1= PS2= HOME=/root
ExecStart=/bin/sh -c 'stty -echo -onlcr; echo the shell is ready; exec /bin/sh'
StandardInput=tty
TTYPath=/dev/hvc0
KillSignal=SIGHUP

[Install]
WantedBy=multi-user.target
END
systemctl enable root-shell.service serial-getty@hvc1 serial-getty@hvc2 serial-getty@hvc3 serial-getty@hvc4
# Nothing needs these, and each costs time under emulation.
systemctl mask getty@tty1.service getty-static.service timers.target ldconfig.service \
    e2scrub_reap.service systemd-journal-catalog-update.service systemd-hwdb-update.service

# Compiling the plugins takes many minutes under emulation, so a daemon fills the cache here, with a
# simulated node that wakes the same plugins. The guest uses the cache only if its CPU matches.
{
    echo 'isolation.mode = "advisory"'
    cat /etc/hostler/hostler.toml
    printf '[plugins.vfio.settings]\ndevices = "all"\n'
} >compiling.toml
export HOSTLER_SOCKET=/setup/hostler.sock
hostler daemon --config compiling.toml --state-dir /setup/state --simulate mixed &
# A plugin is compiled for its first call, after which its line has a call's duration.
for plugin in generic pcie rdma vfio; do
    timeout 300 sh -c "until hostler plugin list 2>&1 | grep -qE '^$plugin .* [0-9.]+[^ ]*s '; do
        kill -0 $! || exit; sleep 0.2
    done"
done
kill $!
wait $!

if [ -e released.deb ]; then
    mkdir -p /opt/upgrade
    mv released.deb /opt/upgrade
    mv hostler.deb /opt/upgrade/current.deb
    # That release has no plugin of this name.
    sed '/^\[plugins.vfio.limits]/,+2d' /etc/hostler/hostler.toml >/opt/upgrade/released.toml
fi

cd /
rm -r /setup
