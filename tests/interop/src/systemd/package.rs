//! A package or a tarball, from its installation to its purge, under running jobs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::node::{CONFIG, Node};
use super::{boot, service};
use crate::checks::{Checks, same};
use crate::deb;
use crate::guest::Guest;
use crate::probe::Access::{Allowed, Denied};
use crate::probe::Probe;

/// Gives a package manager somewhere to write.
const WRITABLE: &str = r#"set -e
for folder in bin sbin share; do
    mkdir -p /run/usr/$folder /run/usr/$folder.work
    mount -t overlay -o lowerdir=/usr/$folder,upperdir=/run/usr/$folder,workdir=/run/usr/$folder.work \
        overlay /usr/$folder
done
rm -f /usr/sbin/policy-rc.d /etc/dpkg/dpkg.cfg.d/*
"#;
const RPM: &str = "rpm --dbpath /var/lib/rpm";
/// This fences a cgroup that the default of `fence.cgroups` does not cover.
const FENCED: &str = "fence = { mode = 'enforce', cgroups = ['jobs.slice'] }\n";

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Deb,
    Rpm,
    Tar,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Deb, Self::Rpm, Self::Tar];

    fn prefix(self) -> &'static str {
        if self == Self::Tar { "/usr/local" } else { "/usr" }
    }

    /// The script that installs a file in `/run/packages`, or upgrades to it.
    fn install(self, name: &str) -> String {
        let file = format!("/run/packages/{name}");
        match self {
            Self::Deb => format!("dpkg --install {file}"),
            // On Debian, rpm does not know what else is installed.
            Self::Rpm => format!("{RPM} --upgrade --nodeps {file}"),
            Self::Tar => format!(
                "rm -rf /run/tarball; mkdir /run/tarball; tar -xf {file} -C /run/tarball
                /run/tarball/*/install.sh"
            ),
        }
    }

    fn remove(self) -> String {
        match self {
            Self::Deb => "dpkg --remove hostler".into(),
            Self::Rpm => format!("{RPM} --erase hostler"),
            Self::Tar => "/run/tarball/*/install.sh --remove".into(),
        }
    }
}

/// Tests the package that `cargo xtask deb` makes.
pub fn debian(hostler: &Path, checks: &mut Checks) -> Result<()> {
    let packages = tempfile::tempdir()?;
    let pack = |version: &str| deb::pack(hostler, version, packages.path());
    lifecycle(Format::Deb, &pack(deb::VERSION)?, &pack(&format!("{}+1", deb::VERSION))?, checks)
}

/// `next` is a later version of `first`.
pub fn lifecycle(format: Format, first: &Path, next: &Path, checks: &mut Checks) -> Result<()> {
    let packages = tempfile::tempdir()?;
    for (file, name) in [(first, "first"), (next, "next")] {
        let copied = fs::copy(file, packages.path().join(name));
        copied.with_context(|| format!("cannot copy {}", file.display()))?;
    }
    let guest = boot::boot_in(Guest::empty()?)?;
    guest.copy_folder(packages.path(), "/run/packages")?;
    guest.copy_folder("/var/lib/dpkg".as_ref(), "/var/lib/dpkg")?;
    guest.sh(WRITABLE)?;
    guest.hide(&["/usr/local/lib", "/usr/local/share"])?;

    let prefix = format.prefix();
    guest.run(&["sh", "-ec", &format.install("first")])?;
    installed(&guest, prefix, checks);
    boot::simulate(&guest, &format!("{prefix}/bin/hostler"))?;
    let node = Node::start(guest, true)?;
    service::ordering(&node, checks)?;
    service::kubernetes(&node, checks)?;
    node.guest.write(CONFIG, FENCED)?;
    node.systemctl(&["restart", "hostler"])?;
    let nobody = ["--uid", "nobody"];
    node.service("job", &nobody, &node.a.job("job"))?;
    node.service("outsider", &nobody, &Probe::command("outsider"))?;
    let (job, outsider) = (Probe::find(&node.guest, "job")?, Probe::find(&node.guest, "outsider")?);
    let sh = |script: &str| node.guest.run(&["sh", "-ec", script]);

    checks.check("an upgrade restarts the daemon, and keeps jobs, fence and configuration", || {
        let before = node.property("hostler", "InvocationID")?;
        sh(&format.install("next"))?;
        same("restarted", node.property("hostler", "InvocationID")? != before, true)?;
        same("configuration", sh(&format!("cat {CONFIG}"))?, FENCED.trim())?;
        node.lists(&job, &node.a, "fenced")?;
        node.confines(&job, &node.a)?;
        node.both(&outsider, Denied)
    });
    checks.check("when the daemon will not start, hostler unfence lifts every fence", || {
        node.guest.write(CONFIG, "no-such-key = true\n")?;
        same("restarted", node.systemctl(&["restart", "hostler"]).is_ok(), false)?;
        node.both(&outsider, Denied)?;
        sh("hostler unfence")?;
        node.both(&outsider, Allowed)?;
        node.confines(&job, &node.a)
    });
    node.guest.write(CONFIG, FENCED)?;
    node.systemctl(&["restart", "hostler"])?;
    checks.check("removal lifts the fence, and keeps jobs, store and configuration", || {
        node.both(&outsider, Denied)?;
        sh(&format.remove())?;
        sh("test -f /var/lib/hostler/hostler.db")?;
        same("configuration", sh(&format!("cat {CONFIG}"))?, FENCED.trim())?;
        let files =
            "bin/hostler share/doc/hostler share/man/man1/hostler* lib/systemd/system/hostler*";
        same("left", sh(&format!("cd {prefix}; ls -d {files} 2>/dev/null || true"))?, "")?;
        same("daemon", node.property("hostler", "ActiveState")?, "inactive")?;
        node.both(&outsider, Allowed)?;
        node.confines(&job, &node.a)
    });
    checks.check("installed again, it finds the job", || {
        sh(&format.install("next"))?;
        node.lists(&job, &node.a, "fenced")
    });
    checks.check("an upgrade leaves a unit off that the operator has turned off", || {
        node.systemctl(&["disable", "--now", "hostler"])?;
        // rpm installs the same version again only if it is told to.
        sh(&format.install("next").replace("--upgrade", "--upgrade --replacepkgs"))?;
        same("unit", node.property("hostler", "UnitFileState")?, "disabled")?;
        same("daemon", node.property("hostler", "ActiveState")?, "inactive")
    });
    if format != Format::Deb {
        return Ok(());
    }
    node.systemctl(&["enable", "--now", "hostler"])?;
    checks.check("a purge leaves no store, configuration or unit", || {
        sh("dpkg --purge hostler")?;
        let left = "find /etc/hostler/* /var/lib/hostler /etc/systemd/system/*/hostler.service";
        same("left", sh(&format!("{left} -maxdepth 0 2>/dev/null || true"))?, "")
    });
    Ok(())
}

fn installed(guest: &Guest, prefix: &str, checks: &mut Checks) {
    let sh = |script: &str| guest.run(&["sh", "-ec", script]);
    checks.check("it starts a daemon for the real hardware, now and at boot", || {
        same("unit", sh("systemctl is-enabled hostler")?, "enabled")?;
        same("simulation", guest.status()?.simulation, None::<String>)?;
        sh("hostler run --gpus 0 -- grep hostler- /proc/self/cgroup").map(drop)
    });
    checks.check("every setting that its configuration suggests is valid", || {
        let settings = format!("sed -E 's/^#([a-z])/\\1/' {CONFIG} >/run/suggested.toml");
        sh(&format!("groupadd gpu-admins; {settings}; grep ^fence /run/suggested.toml"))?;
        sh("hostler config check /run/suggested.toml").map(drop)
    });
    checks.check("it has man pages, completions and the manual", || {
        sh(&format!(
            "cd {prefix}/share; zcat man/man1/hostler-run.1.gz | grep -q gpus
            bash -ec '. bash-completion/completions/hostler; complete -p hostler'
            grep -q fence.mode doc/hostler/reference/configuration.md"
        ))
        .map(drop)
    });
    checks.check("the demo runs", || sh("hostler demo 2>&1 | grep 'been removed'").map(drop));
}
