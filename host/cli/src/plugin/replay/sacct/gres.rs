//! What Slurm's lists of resources say about GPUs.

/// Slurm before 20.11 could print its hash of "gpu" in place of the name.
const GPU_NAMES: [&str; 2] = ["gpu", "7696487"];

#[derive(Debug, Default, PartialEq)]
pub struct Resources {
    /// On all nodes together.
    pub gpus: u32,
    pub nodes: Option<u32>,
    pub names_model: bool,
    /// Whether it has shards or MPS, which are parts of a GPU.
    pub has_parts: bool,
    /// Whether the end of the list is missing. `gpus` is then 0 unless the total is still there.
    pub is_cut: bool,
}

/// Reads TRES, like `cpu=8,gres/gpu:a100=2,gres/gpu=2`, or the older GRES, like `gpu:2`.
pub fn parse(list: &str) -> Option<Resources> {
    let mut found = Resources { is_cut: list.ends_with('+'), ..Default::default() };
    let whole = if found.is_cut { list.rsplit_once(',').unwrap_or_default().0 } else { list };
    let (mut total, mut of_models) = (None, 0u32);
    for item in whole.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (name, count) = item.rsplit_once('=').or(item.rsplit_once(':'))?;
        let name = name.strip_prefix("gres/").unwrap_or(name);
        let (kind, model) = name.split_once(':').unwrap_or((name, ""));
        match kind {
            "node" => found.nodes = Some(count.parse().ok()?),
            "shard" | "mps" => found.has_parts = true,
            _ if !GPU_NAMES.contains(&kind) => {}
            _ if model.is_empty() => total = Some(count.parse().ok()?),
            _ => of_models = of_models.checked_add(count.parse().ok()?)?,
        }
    }
    found.names_model = of_models > 0;
    // The total includes each model's count. A site may record either or both.
    found.gpus = total.unwrap_or(if found.is_cut { 0 } else { of_models });
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_counts_once() {
        for (list, gpus) in [
            ("cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=1.50G,node=1", 2),
            ("gres/gpu:a100=2,gres/gpu:1g.5gb=1", 3),
            ("gres/gpu=4,gres/gpu:a100=1", 4),
            ("gres/gpumem=40G,gres/gpuutil=100,license/gpu=2", 0),
            ("gpu:2,mic:1", 2),
            ("7696487:4", 4),
            ("", 0),
        ] {
            assert_eq!(parse(list).unwrap().gpus, gpus, "{list}");
        }
        for list in ["COMPLETED", "gres/gpu=two", "gres/gpu=-1"] {
            assert_eq!(parse(list), None, "{list}");
        }
    }

    #[test]
    fn list_that_is_cut_counts_only_a_whole_total() {
        for (list, gpus) in
            [("billing=3+", 0), ("gres/gpu=1+", 0), ("gres/gpu:t4=1,g+", 0), ("gres/gpu=16,m+", 16)]
        {
            let found = parse(list).unwrap();
            assert_eq!((found.gpus, found.is_cut), (gpus, true), "{list}");
        }
    }
}
