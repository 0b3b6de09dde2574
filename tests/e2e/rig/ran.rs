//! A command that has ended, and what a test requires of it.

use std::process::Command;

use serde_json::Value;

/// What a command that has ended printed.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn failed(self, code: i32, message: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(message),
            "{code} {message:?}: {self:#?}"
        );
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }

    /// Requires each of these on stdout, where any run of spaces counts as one.
    #[track_caller]
    pub fn printed(self, texts: &[&str]) -> Self {
        let squeezed = Vec::from_iter(self.stdout.split(' ').filter(|w| !w.is_empty())).join(" ");
        for text in texts {
            assert!(squeezed.contains(text), "no {text:?} in:\n{}\n{}", self.stdout, self.stderr);
        }
        self
    }
}
