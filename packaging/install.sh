#!/bin/sh
# Installs or upgrades Hostler in /usr/local, from the unpacked tarball around this script.
# With --remove, it removes Hostler. It never replaces or removes the configuration or the store.
set -eu
umask 022
cd "$(dirname "$0")"

program=/usr/local/bin/hostler
units=/usr/local/lib/systemd/system
share=/usr/local/share

fail() {
    echo "error: $1" >&2
    exit 1
}

systemd_runs() {
    [ -d /run/systemd/system ]
}

remove_documents() {
    rm -rf $share/doc/hostler
    rm -f $share/man/man1/hostler.1.gz $share/man/man1/hostler-*.1.gz \
        $share/bash-completion/completions/hostler $share/fish/vendor_completions.d/hostler.fish \
        $share/zsh/site-functions/_hostler
}

add() {
    [ -f usr/local/bin/hostler ] || fail "this script must be in an unpacked tarball"
    [ ! -e /usr/bin/hostler ] || fail "a package has installed /usr/bin/hostler; upgrade that, or remove it first"
    # Jobs and container hooks may run the binary at any moment, so it is replaced in one step.
    install -D usr/local/bin/hostler $program.new
    if ! $program.new --version; then
        rm $program.new
        fail "this tarball does not run here, on $(uname -m); it needs glibc 2.34 or later"
    fi
    mv $program.new $program

    is_first=true
    [ ! -e $units/hostler.service ] || is_first=false
    remove_documents
    # One file at a time, because some of the folders may be links, like Debian's /usr/local/man.
    find usr/local/lib usr/local/share -type f | while read -r file; do
        mkdir -p "/${file%/*}"
        cp "$file" "/$file"
        chmod a+rX "/$file"
    done
    mkdir -p /etc/hostler/conf.d /etc/hostler/plugins
    [ -e /etc/hostler/hostler.toml ] || install -m 644 etc/hostler/hostler.toml /etc/hostler

    if $is_first && command -v systemctl >/dev/null; then
        systemctl --quiet enable hostler.service
    fi
    if ! systemd_runs; then
        echo "systemd is not running, so start the daemon yourself: $program daemon"
        return
    fi
    systemctl daemon-reload
    # Jobs keep running and stay confined. A unit that the operator has turned off stays off.
    if systemctl --quiet is-enabled hostler.service || systemctl --quiet is-active hostler.service; then
        systemctl restart hostler.service
    fi
}

remove() {
    [ -e $units/hostler.service ] || fail "Hostler was not installed from a tarball"
    if systemd_runs; then
        systemctl stop hostler.service
    fi
    if command -v systemctl >/dev/null; then
        systemctl --quiet disable hostler.service
    fi
    # The fence outlives the daemon, and after this nobody could get a lease to pass it.
    $program unfence || echo "hostler: a fence may be left; a reboot lifts it" >&2
    rm -f $program $units/hostler.service $units/user@.service.d/hostler.conf
    remove_documents
    if systemd_runs; then
        systemctl daemon-reload
    fi
}

case "$*" in
    "") action=add ;;
    --remove) action=remove ;;
    *) echo "usage: install.sh [--remove]" >&2 && exit 2 ;;
esac
[ "$(id -u)" = 0 ] || fail "this needs root; run it with sudo"
$action
