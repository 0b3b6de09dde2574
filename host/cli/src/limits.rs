//! Tells Go and Java of the limits that a job's cgroup hides from them.
//!
//! Both read only their own cgroup (Java until JDK-8322420), so they would size themselves for the
//! whole machine and then be throttled or killed.

use std::ffi::OsString;

use hostler_linux::HiddenLimits;
use rustix::thread::sched_getaffinity;

const GO: &str = "GOMAXPROCS";
const JAVA: &str = "JAVA_TOOL_OPTIONS";
/// A JVM will not start with an option that it does not know, and versions differ in theirs.
const IGNORE_UNKNOWN: &str = "-XX:+IgnoreUnrecognizedVMOptions";

/// Returns the variables for the job's command. This process must already be in the job's cgroup.
pub fn variables(
    inherited: impl Fn(&'static str) -> Option<OsString>,
) -> Vec<(&'static str, OsString)> {
    let HiddenLimits { cpus, memory } = HiddenLimits::of_this_process();
    let allowed = sched_getaffinity(None).map_or(u64::MAX, |set| set.count().into());
    let installed = rustix::system::sysinfo();
    let installed = u128::from(installed.totalram) * u128::from(installed.mem_unit);
    let binding = HiddenLimits {
        cpus: cpus.filter(|&cpus| cpus < allowed),
        memory: memory.filter(|&bytes| u128::from(bytes) < installed),
    };
    limit_variables(binding, inherited)
}

/// Never overrides what the user or an outer job has set.
fn limit_variables(
    HiddenLimits { cpus, memory }: HiddenLimits,
    inherited: impl Fn(&'static str) -> Option<OsString>,
) -> Vec<(&'static str, OsString)> {
    let mut variables = Vec::new();
    if let (Some(cpus), None) = (cpus, inherited(GO)) {
        // Go's own default is never below 2.
        variables.push((GO, cpus.max(2).to_string().into()));
    }
    let existing = inherited(JAVA).unwrap_or_default();
    let options = [("-XX:ActiveProcessorCount=", cpus), ("-XX:MaxRAM=", memory)].into_iter();
    let options = options.filter(|(option, _)| !existing.to_string_lossy().contains(option));
    let added = String::from_iter(options.filter_map(|(name, it)| Some(format!(" {name}{}", it?))));
    if !added.is_empty() {
        let mut all = OsString::from(format!("{IGNORE_UNKNOWN}{added}"));
        if !existing.is_empty() {
            all.extend([" ".into(), existing]);
        }
        variables.push((JAVA, all));
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_added_to_what_the_user_has_set_and_replace_none_of_it() {
        let limits = HiddenLimits { cpus: Some(1), memory: Some(4096) };
        let java = format!("{IGNORE_UNKNOWN} -XX:ActiveProcessorCount=1 -XX:MaxRAM=4096");
        assert_eq!(limit_variables(limits, |_| None), [(GO, "2".into()), (JAVA, java.into())]);

        let users = |name| Some(if name == GO { "8" } else { "-XX:MaxRAM=1g" }.into());
        let java = format!("{IGNORE_UNKNOWN} -XX:ActiveProcessorCount=1 -XX:MaxRAM=1g");
        assert_eq!(limit_variables(limits, users), [(JAVA, java.into())]);
        assert_eq!(limit_variables(HiddenLimits::default(), users), []);
    }
}
