//! Answers the flags of `sbatch` and `srun` with Hostler's spelling.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const COMMANDS: [&str; 4] = ["run", "submit", "reserve", "place"];

/// Each row has some of Slurm's flags, the flag that a command must have for the advice to hold,
/// and the advice.
#[rustfmt::skip]
const ADVICE: &[(&str, &str, &str)] = &[
    ("-G --gpus-per-node --gpus-per-task", "gpus", "write --gpus 2 for two GPUs"),
    ("-t", "time", "write --time 1h30m, or --time 1:30:00"),
    ("-p --partition -q --qos -A --account", "queue",
        "write --queue NAME, with a name from `hostler queues`, or leave it out"),
    ("-C --constraint", "model", "write --model a100, --min-memory 40G or --label NAME=VALUE"),
    ("-J --job-name", "name", "write --name TEXT"),
    ("-I --immediate", "no-wait", "write --no-wait, or --wait 30s"),
    ("-d --dependency", "after", "write --after JOB for afterok, or --after-any JOB for afterany"),
    ("--mail-type --mail-user", "notify", "write --notify start,end,fail"),
    ("--mem --mem-per-cpu --mem-per-gpu", "gpus",
        "Hostler does not book the node's memory, so leave it out; --min-memory 40G asks for GPUs \
         of that size"),
    ("-c --cpus-per-task --cpus-per-gpu", "gpus", "Hostler does not book CPUs, so leave it out"),
    ("-N --nodes -n --ntasks --ntasks-per-node -w --nodelist", "gpus",
        "a job is one command on this node, so leave it out"),
    ("--pty", "bind-cpus", "`hostler run` keeps your terminal, so leave it out"),
];

/// Replaces clap's tip, which would be to pass the flag to the job.
pub fn explain(mut error: clap::Error, cli: clap::Command) -> clap::Error {
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
        && let Some(advice) = advice(flag, cli)
    {
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
    }
    error
}

fn advice(flag: &str, cli: clap::Command) -> Option<String> {
    let (_, needed, advice) =
        ADVICE.iter().find(|(flags, ..)| flags.split(' ').any(|it| it == flag))?;
    let typed = cli.clone().ignore_errors(true).try_get_matches().ok()?;
    let name = typed.subcommand_name().filter(|name| COMMANDS.contains(name))?;
    let has_needed = |it: &clap::Arg| {
        it.get_long() == Some(needed) || it.get_all_aliases().is_some_and(|it| it.contains(needed))
    };
    let applies = cli.find_subcommand(name)?.get_arguments().any(has_needed);
    applies.then(|| format!("{flag} is Slurm's; {advice}"))
}
