//! A job's name, which every user of the node can see.

use std::ffi::OsString;
use std::path::Path;

use hostler_core::{LONGEST_JOB_NAME, is_job_name, printable};

const SCRIPT_ENDINGS: [&str; 12] =
    ["py", "ipynb", "sh", "bash", "r", "jl", "js", "lua", "m", "pl", "rb", "jar"];

pub fn parse(text: &str) -> Result<String, String> {
    let name = text.trim();
    if !is_job_name(name) {
        return Err(format!("a name is one line of 1 to {LONGEST_JOB_NAME} characters"));
    }
    Ok(name.into())
}

/// Arguments can hold secrets, so only the name of a script that exists, or of a Python module, is
/// taken from them.
pub fn default_name(command: &[OsString], is_file: impl Fn(&Path) -> bool) -> String {
    let last_part = |word: &OsString| {
        Path::new(word).file_name().unwrap_or(word).to_string_lossy().into_owned()
    };
    let Some((program, arguments)) = command.split_first() else { return "job".into() };
    let is_script = |word: &&OsString| {
        let ending = Path::new(word).extension().unwrap_or_default();
        SCRIPT_ENDINGS.iter().any(|it| ending.eq_ignore_ascii_case(it)) && is_file(Path::new(word))
    };
    let program = last_part(program);
    let options = arguments.iter().take_while(|word| word.as_encoded_bytes().starts_with(b"-"));
    let module = options.zip(arguments.iter().skip(1)).find(|(option, _)| *option == "-m");
    let name = match (module, arguments.iter().find(is_script)) {
        (Some((_, module)), _) if program.starts_with("python") => {
            format!("{program} -m {}", module.to_string_lossy())
        }
        (_, Some(script)) => format!("{program} {}", last_part(script)),
        _ => program,
    };
    let name = String::from_iter(printable(name.trim()).chars().take(LONGEST_JOB_NAME));
    if name.is_empty() { "job".into() } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_name_has_the_program_and_its_script_but_no_other_argument() {
        for (command, name) in [
            ("/usr/bin/python3 -u src/train.py --token secret", "python3 train.py"),
            ("torchrun --nproc-per-node 2 src/train.py", "torchrun train.py"),
            ("python -u -m torch.distributed.run src/train.py", "python -m torch.distributed.run"),
            ("python src/train.py -m secret", "python train.py"),
            ("python --password secret.py", "python"),
            ("mysql -m secret", "mysql"),
            ("sh -c secret", "sh"),
            ("", "job"),
        ] {
            let command = Vec::from_iter(command.split(' ').map(OsString::from));
            assert_eq!(default_name(&command, |path| path.ends_with("train.py")), name);
        }
    }
}
