//! Processes in the guest that run scripts for a case: shells on terminals, and jobs.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::cards::Card;
use super::terminal::Terminal;
use super::wait::{PATIENCE, eventually};
use crate::checks::same;
use crate::probe::Access;

pub trait Process {
    fn name(&self) -> &str;

    /// Runs a script under `set -e`, in a child of this process, and returns its trimmed output.
    fn sh(&self, script: &str) -> Result<String>;

    /// Opens each node afresh. Only the device filter's `EPERM` counts as a denial.
    fn expect(&self, nodes: &[String], wanted: Access) -> Result<()> {
        ensure!(!nodes.is_empty(), "there is no node to open");
        // Without the test, a missing node would be made as a file.
        let open = r#"test -c "$node"; (true <>"$node") 2>&1 && echo opened || true"#;
        let answers = self.sh(&format!("for node in {}; do {open}; done", nodes.join(" ")))?;
        same("answers", answers.lines().count(), nodes.len())?;
        for (node, answer) in nodes.iter().zip(answers.lines()) {
            let found = match answer {
                "opened" => Access::Allowed,
                _ if answer.ends_with("Operation not permitted") => Access::Denied,
                _ => bail!("{} opens {node}: {answer}", self.name()),
            };
            same(&format!("{} opens {node}", self.name()), found, wanted)?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Shell {
    user: String,
    terminal: Terminal,
    /// Root's terminal, through which a job is reached even after its user has logged out.
    root: Terminal,
}

impl Shell {
    pub fn root(terminal: &Terminal) -> Self {
        Self { user: "root".into(), terminal: terminal.clone(), root: terminal.clone() }
    }

    /// Logs in at a getty's prompt, so through `login`, PAM and logind.
    pub fn log_in(user: &str, terminal: &Terminal, root: &Terminal) -> Result<Self> {
        let shell = Self { user: user.into(), terminal: terminal.clone(), root: root.clone() };
        shell.log_in_again().map(|()| shell)
    }

    /// Logs the same user in on the same terminal, after `log_out`.
    pub fn log_in_again(&self) -> Result<()> {
        let Self { user, terminal, .. } = self;
        // The getty drops what is typed before it is ready, and repeats its prompt for an empty line.
        eventually(|| {
            terminal.type_line("")?;
            terminal.read_until("login: ", Duration::from_secs(3))
        })?;
        terminal.type_line(user)?;
        terminal.read_until("\n$ ", PATIENCE).with_context(|| format!("{user} cannot log in"))?;
        // On Linux 5.10 the first line after a login sometimes gets no answer.
        eventually(|| {
            terminal.type_line("stty -echo -onlcr; PS1= PS2=; echo quiet-$((1 + 1))")?;
            terminal.read_until("quiet-2", Duration::from_secs(3))
        })?;
        Ok(())
    }

    pub fn log_out(&self) -> Result<()> {
        self.terminal.type_line("exit")?;
        self.terminal.read_until("login: ", PATIENCE).map(drop)
    }

    /// Starts `hostler run` for this card in the background, and waits until the job runs.
    pub fn job_on(&self, card: Card) -> Result<Job> {
        self.job(&card.request())
    }

    /// Starts `hostler run` with these flags in the background, and waits until the job runs.
    pub fn job(&self, flags: &str) -> Result<Job> {
        self.waiter(flags)?.started()
    }

    /// Starts `hostler run` with these flags in the background.
    pub fn waiter(&self, flags: &str) -> Result<Waiter> {
        let folder = self.sh("mktemp --directory")?;
        let client = self.sh(&format!(
            "cd {folder}; nohup hostler run {flags} -- job serve {folder} >log 2>&1 & echo $!"
        ))?;
        Ok(Waiter { shell: self.clone(), folder, client })
    }
}

/// A `hostler run` whose job may not have started yet.
pub struct Waiter {
    shell: Shell,
    folder: String,
    /// The pid of `hostler run`.
    client: String,
}

impl Waiter {
    /// Waits until the job runs.
    pub fn started(self) -> Result<Job> {
        let Self { shell, folder, client } = self;
        let pid = shell.sh(&format!(
            "cd {folder}
            until test -s pid; do test -e /proc/{client}/exe || {{ cat log >&2; exit 1; }}; sleep 0.1; done
            cat pid"
        ))?;
        let name = format!("the job of {}", shell.user);
        Ok(Job { name, pid: pid.parse()?, folder, root: Shell::root(&shell.root) })
    }
}

impl Process for Shell {
    fn name(&self) -> &str {
        &self.user
    }

    fn sh(&self, script: &str) -> Result<String> {
        self.sh_within(script, PATIENCE)
    }
}

impl Shell {
    /// Runs a script with its own time limit.
    pub fn sh_within(&self, script: &str, patience: Duration) -> Result<String> {
        // Each script has its own mark, so that a late answer to an earlier script is not mistaken
        // for this one's.
        let mark = format!("<{:08x}>", fastrand::u32(..));
        self.terminal.type_line(&format!(
            "printf '{mark}'; (set -e; eval {}) </dev/null 2>/tmp/stderr-$$; status=$?; \
             printf '{mark}'; [ $status = 0 ] || cat /tmp/stderr-$$; printf '{mark}%s{mark}' $status",
            quoted(script)
        ))?;
        let next = || self.terminal.read_until(&mark, patience).context(format!("`{script}`"));
        let (_earlier, output, complaint, status) = (next()?, next()?, next()?, next()?);
        let (output, complaint) = (output.trim(), complaint.trim());
        ensure!(status == "0", "exit code {status}: {complaint} {output} (from `{script}`)");
        Ok(output.into())
    }
}

/// The command of a `hostler run`. It lives until it is ended, so it can be tried again and again.
pub struct Job {
    name: String,
    pub pid: i32,
    folder: String,
    root: Shell,
}

impl Job {
    pub fn is_alive(&self) -> Result<bool> {
        Ok(self.root.sh(&format!("test ! -e /proc/{}/exe || echo alive", self.pid))? == "alive")
    }

    pub fn end(self) -> Result<()> {
        self.root.sh(&format!("kill {}", self.pid)).map(drop)
    }
}

impl Process for Job {
    fn name(&self) -> &str {
        &self.name
    }

    fn sh(&self, script: &str) -> Result<String> {
        self.root.sh(&format!("timeout --verbose 30 job ask {} {}", self.folder, quoted(script)))
    }
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
