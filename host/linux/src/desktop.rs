//! Tells a desktop's processes from work, on a GPU whose driver does not say who computes.
//!
//! Both open the same nodes, so only the program can tell. Anybody can choose a name, and so only
//! files that root installed are believed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use hostler_core::DeviceNode;
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};

/// The programs that draw without one of the [`TOOLKITS`], or keep nodes open for those that do.
const PROGRAMS: &str = "systemd-logind elogind elogind-daemon seatd plymouthd \
    Xorg Xwayland Xvnc Xtigervnc \
    gnome-shell mutter kwin_wayland kwin_x11 cinnamon xfwm4 marco picom \
    sway weston labwc wayfire river niri Hyprland cosmic-comp gamescope \
    chrome chromium chromium-browser msedge brave code electron firefox firefox-bin firefox-esr";
const TOOLKITS: [&str; 4] = ["libgtk-3.so", "libgtk-4.so", "libQt5Gui.so", "libQt6Gui.so"];
/// What the kernel appends to the path of a file that an upgrade has replaced.
const DELETED: &str = " (deleted)";
const TIMEOUT: Duration = Duration::from_secs(2);

/// Whether a desktop could be drawing on a device. Some FPGAs have a render node too.
pub fn can_use(class: &str, nodes: &[DeviceNode]) -> bool {
    let is_card = |node: &DeviceNode| node.claim.to_string_lossy().starts_with("/dev/dri/card");
    class == "gpu" || nodes.iter().any(is_card)
}

/// Whether a process is init, or an installed display server, compositor, browser or windowed
/// program that has loaded only installed libraries. It may block for a while.
pub fn includes(pid: i32) -> bool {
    // logind stores its descriptors there. A user's own service manager stores anybody's.
    pid == 1 || ask_with_timeout(TIMEOUT, pid, runs_desktop_program)
}

/// A process that is stuck in a driver can hold up whoever reads its memory map. It then counts as
/// work, and is not asked about again before that read returns, so that it costs one thread.
fn ask_with_timeout(timeout: Duration, pid: i32, question: fn(i32) -> bool) -> bool {
    static OVERDUE: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());
    let overdue = || OVERDUE.lock().unwrap_or_else(PoisonError::into_inner);
    if overdue().contains(&pid) {
        return false;
    }
    let (sender, answer) = mpsc::channel();
    let ask = move || {
        // Nobody listens to a late answer.
        let _ = sender.send(question(pid));
        overdue().remove(&pid);
    };
    if std::thread::Builder::new().name("desktop".into()).spawn(ask).is_err() {
        return false;
    }
    answer.recv_timeout(timeout).unwrap_or_else(|_| {
        // The lock keeps the thread from finishing between this check and the insertion.
        let mut overdue = overdue();
        answer.try_recv().unwrap_or_else(|_| {
            overdue.insert(pid);
            false
        })
    })
}

fn runs_desktop_program(pid: i32) -> bool {
    let process = Path::new("/proc").join(pid.to_string());
    let exe = process.join("exe");
    let Ok(maps) = std::fs::read(process.join("maps")) else { return false };
    let maps = String::from_utf8_lossy(&maps);
    let libraries = Vec::from_iter(maps.lines().filter_map(Library::parse));
    let is_installed_here = |library: &Library| {
        // Only root may follow these links, which are right in any mount namespace.
        let mapped = stat(&process.join("map_files").join(&library.range));
        mapped.or_else(|| stat(library.path.as_ref())).is_some_and(|file| is_installed(&file))
    };
    stat(&exe).is_some_and(|file| {
        is_installed(&file)
            && (libraries.iter().any(Library::is_toolkit) || is_known_program(&exe, &file))
    }) && libraries.iter().all(is_installed_here)
}

fn is_known_program(exe: &Path, file: &Statx) -> bool {
    let Ok(link) = exe.read_link() else { return false };
    let path = PathBuf::from(link.to_string_lossy().trim_end_matches(DELETED));
    let is_known = PROGRAMS.split(' ').any(|name| path.file_name() == Some(name.as_ref()));
    let identity = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor, file.stx_ino);
    // A hard link, or a mount in a user's own namespace, can give any of root's files any name.
    is_known
        && path.parent().and_then(stat).is_some_and(|folder| is_installed(&folder))
        && (file.stx_nlink == 0 || stat(&path).is_some_and(|it| identity(&it) == identity(file)))
}

fn is_installed(file: &Statx) -> bool {
    file.stx_uid == 0 && file.stx_mode & 0o022 == 0
}

/// The file's server is not asked, because it may be a dead NFS mount or a user's FUSE.
fn stat(path: &Path) -> Option<Statx> {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS).ok()
}

/// The code of a shared library in a process's memory.
#[derive(Debug, PartialEq)]
struct Library<'a> {
    /// As `map_files` names it, without leading zeros.
    range: String,
    path: &'a str,
}

impl<'a> Library<'a> {
    /// Code that a program compiles as it runs, as browsers and Qt do, is no library.
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| address.trim_start_matches('0'));
        let is_code = fields.next()?.contains('x');
        let path = fields.nth(3)?.trim_start().trim_end_matches(DELETED);
        let library = Self { range: format!("{start}-{end}"), path };
        (is_code && library.name().contains(".so")).then_some(library)
    }

    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    fn is_toolkit(&self) -> bool {
        TOOLKITS.iter().any(|toolkit| self.name().starts_with(toolkit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_code_of_a_shared_library_is_one() {
        let maps = "00400000-00452000 r-xp 00000000 08:02 17      /opt/my app/libgtk-4.so.1 (deleted)\n\
                    7f00-7f10 r--p 00000000 08:02 18      /etc/ld.so.cache\n\
                    7f10-7f20 r-xs 00000000 00:01 19      /memfd:JITCode:QtQml (deleted)\n\
                    7f20-7f30 rwxp 00000000 00:00 0 ";
        let found = Vec::from_iter(maps.lines().filter_map(Library::parse));
        let (range, path) = ("400000-452000".into(), "/opt/my app/libgtk-4.so.1");
        assert_eq!(found, [Library { range, path }]);
        assert!(found[0].is_toolkit());
    }

    #[test]
    fn process_that_holds_up_the_answer_is_work_until_it_lets_go() {
        static STUCK: Mutex<()> = Mutex::new(());
        let (pid, stuck) = (-7, STUCK.lock().unwrap());
        assert!(!ask_with_timeout(Duration::from_millis(10), pid, |_| STUCK.lock().is_ok()));
        assert!(!ask_with_timeout(Duration::MAX, pid, |_| true), "it is not asked about again");
        drop(stuck);
        while !ask_with_timeout(Duration::MAX, pid, |_| true) {
            std::thread::yield_now();
        }
    }

    #[test]
    fn init_is_part_of_a_desktop_and_this_program_is_not() {
        assert!(includes(1));
        assert!(!includes(std::process::id().cast_signed()));
    }

    /// The range becomes a file's name in `/proc`, and a user chooses the library's path.
    #[test]
    fn fuzzing_a_librarys_path_changes_neither_its_range_nor_whether_it_is_code() {
        hostler_test_support::fuzz::run(&["/opt/a b/libgtk-4.so.1 (deleted)"], |mutant| {
            let line = |mode| format!("00400000-00452000 {mode} 0 08:02 17   {}", mutant.text());
            assert_eq!(Library::parse(&line("r--p")), None);
            let code = line("r-xp");
            Library::parse(&code).inspect(|it| assert_eq!(it.range, "400000-452000")).is_some()
        });
    }
}
