//! Setting a lease's variables in a shell.

use anyhow::bail;
use clap::ValueEnum;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Shell {
    /// Also bash and zsh
    #[default]
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    Fish,
}

impl Shell {
    pub fn line(self, name: &str, value: Option<&str>) -> anyhow::Result<String> {
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !name.chars().all(plain) || !name.starts_with(|c: char| !c.is_ascii_digit()) {
            bail!("a shell cannot set the variable {name:?}; use --json");
        }
        Ok(match (self, value.map(shlex::try_quote).transpose()?) {
            (Self::Sh, Some(value)) => format!("export {name}={value}\n"),
            (Self::Sh, None) => format!("unset {name}\n"),
            (Self::Fish, Some(value)) => format!("set -gx {name} {value}\n"),
            (Self::Fish, None) => format!("set -e {name}\n"),
        })
    }
}
