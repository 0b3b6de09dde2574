//! Reads and writes the lines of `gres.conf` that describe one node's `gpu`.

use std::path::PathBuf;

use crate::hostlist;

/// The first line of every file that Hostler writes for Slurm.
pub const HEADER: &str = "# Written by `hostler slurm write`, which replaces any change.";
/// Far more than any node has.
const MAX_FILES: usize = 1 << 13;

/// One device, as Slurm is told of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gres {
    pub kind: Option<String>,
    pub files: Vec<PathBuf>,
    pub cores: Option<String>,
    pub links: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it has AutoDetect={0}, under which Slurm orders the devices by itself")]
    AutoDetect(String),
    #[error("line {0} includes another file, which Hostler does not follow")]
    Include(usize),
    #[error("line {0} has a malformed {1}")]
    Malformed(usize, &'static str),
    #[error("line {0} offers `{1}`, but Slurm tells a prolog only about whole devices")]
    Shares(usize, String),
    #[error("line {0} brings this node's files to more than {MAX_FILES}")]
    TooMany(usize),
}

/// Each device comes with a comment. Every line names the node, so several nodes' files can be
/// joined into one.
pub fn render<'a>(node: &str, devices: impl Iterator<Item = (String, &'a Gres)>) -> String {
    let mut text = format!("{HEADER}\nNodeName={node} AutoDetect=off\n");
    for (comment, Gres { kind, files, cores, links }) in devices {
        let key = if files.len() > 1 { "MultipleFiles" } else { "File" };
        let files = Vec::from_iter(files.iter().map(|it| it.to_string_lossy())).join(",");
        text += &format!("# {comment}\nNodeName={node} Name=gpu");
        let values = [("Type", kind), (key, &Some(files)), ("Cores", cores), ("Links", links)];
        text.extend(values.iter().filter_map(|(key, it)| Some(format!(" {key}={}", it.as_ref()?))));
        // The task prolog sets the variables, as each vendor's plugin wants them.
        text += " Flags=no_gpu_env\n";
    }
    text
}

/// Whether Hostler wrote all of it, for this node alone.
pub fn is_ours(text: &str, node: &str) -> bool {
    let start = format!("NodeName={node} ");
    let is_own = |line: &str| {
        let about = line.strip_prefix(&start);
        about.is_some_and(|it| it == "AutoDetect=off" || it.starts_with("Name=gpu "))
    };
    let mut lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    text.starts_with(HEADER) && lines.all(is_own)
}

/// The node's devices, in the file's order.
pub fn parse(text: &str, node: &str) -> Result<Vec<Gres>, Error> {
    let (mut devices, mut global_detection, mut own_detection) = (Vec::new(), None, None);
    let mut file_count = 0;
    for (number, line) in logical_lines(text) {
        if line.split_whitespace().next().is_some_and(|it| it.eq_ignore_ascii_case("include")) {
            return Err(Error::Include(number));
        }
        let value = |keys: &[&str]| {
            let mut pairs = line.split_whitespace().filter_map(|word| word.split_once('='));
            let (_, value) =
                pairs.find(|(key, _)| keys.iter().any(|it| it.eq_ignore_ascii_case(key)))?;
            Some(value.trim_matches('"').to_owned())
        };
        let has_node = |nodes: String| {
            hostlist::contains(&nodes, node).ok_or(Error::Malformed(number, "NodeName"))
        };
        match value(&["NodeName"]).map(has_node).transpose()? {
            Some(false) => continue,
            Some(true) => own_detection = value(&["AutoDetect"]).or(own_detection),
            None => global_detection = value(&["AutoDetect"]).or(global_detection),
        }
        match value(&["Name"]).unwrap_or_default().to_ascii_lowercase().as_str() {
            "gpu" => {}
            name @ ("mps" | "shard") => return Err(Error::Shares(number, name.into())),
            _ => continue,
        }
        let mut list = |key: &'static str, keys: &[&str]| {
            let Some(list) = value(keys) else { return Ok(None) };
            let files = hostlist::expand(&list).ok_or(Error::Malformed(number, key))?;
            file_count += files.len();
            if file_count > MAX_FILES { Err(Error::TooMany(number)) } else { Ok(Some(files)) }
        };
        let (kind, cores, links) = (value(&["Type"]), value(&["Cores"]), value(&["Links", "Link"]));
        let device = |files: Vec<String>| Gres {
            kind: kind.clone(),
            files: files.into_iter().map(PathBuf::from).collect(),
            cores: cores.clone(),
            links: links.clone(),
        };
        let singles = list("File", &["File", "Files"])?.unwrap_or_default();
        devices.extend(singles.into_iter().map(|file| device(vec![file])));
        devices.extend(list("MultipleFiles", &["MultipleFiles"])?.map(device));
    }
    match own_detection.or(global_detection) {
        Some(detection) if !detection.eq_ignore_ascii_case("off") => {
            Err(Error::AutoDetect(detection))
        }
        _ => Ok(devices),
    }
}

/// Drops comments and the spaces around `=`, and joins continued lines. Each line has the number at
/// which it ends.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let (mut lines, mut current) = (Vec::new(), String::new());
    for (at, line) in text.lines().chain([""]).enumerate() {
        let line = line.split('#').next().unwrap_or_default().trim_end();
        current += line.strip_suffix('\\').unwrap_or(line);
        if !line.ends_with('\\') {
            let line = std::mem::take(&mut current);
            lines.push((at + 1, Vec::from_iter(line.split('=').map(str::trim)).join("=")));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_file_reads_back_even_after_another_nodes() {
        let devices = [
            Gres {
                kind: Some("a".into()),
                files: vec!["/dev/a0".into(), "/dev/all".into()],
                cores: Some("0-3".into()),
                links: Some("-1,2".into()),
            },
            Gres { files: vec!["/dev/a1".into()], ..Gres::default() },
        ];
        let of = |node| render(node, devices.iter().map(|it| ("a device".to_owned(), it)));
        assert_eq!(parse(&(of("n1") + &of("n2")), "n2").unwrap(), devices);
    }

    #[test]
    fn hand_written_file_gives_only_this_nodes_gpus() {
        let text = "AutoDetect=nvml\nnodename=n[1-3] autodetect=off name=gpu \\\n\
                    file = /dev/a[2,0] # File=/dev/no\nNodeName=n4 Name=gpu File=/dev/b\n\
                    Name=nic File=/dev/c";
        let files = parse(text, "n2").unwrap().into_iter().flat_map(|it| it.files);
        assert_eq!(Vec::from_iter(files), ["/dev/a2", "/dev/a0"].map(PathBuf::from));
        assert_eq!(parse(text, "n4"), Err(Error::AutoDetect("nvml".into())));
    }

    #[test]
    fn file_whose_numbering_cannot_be_known_is_refused() {
        assert_eq!(parse("\nInclude other.conf", "n"), Err(Error::Include(2)));
        assert_eq!(parse("Name=gpu File=/dev/a[0", "n"), Err(Error::Malformed(1, "File")));
        assert_eq!(parse("Name=shard Count=8", "n"), Err(Error::Shares(1, "shard".into())));
        let wide = "Name=gpu File=/dev/a[1-5000]\n".repeat(1000);
        assert_eq!(parse(&wide, "n"), Err(Error::TooMany(2)));
    }
}
