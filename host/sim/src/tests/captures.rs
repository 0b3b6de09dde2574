//! Matrices from real machines, which are kept outside the repository.

use std::fs;
use std::path::Path;

use super::{Built, named, skip};
use crate::Node;

/// Each file, whether its GPUs are on NVSwitches, and their NUMA nodes.
const CAPTURES: [(&str, bool, &str); 9] = [
    ("topo/dgx1-v100-cubemesh-8gpu.txt", false, "0 0 0 0 1 1 1 1"),
    ("topo/h100-direct-nv6-4gpu-4nic.txt", false, "3 1 7 5"),
    ("topo/hgx-a100-nvswitch-8gpu-1nic.txt", true, "3 3 1 1 7 7 5 5"),
    ("topo/nv18-nvswitch-8gpu-9nic.txt", true, "0 0 0 0 1 1 1 1"),
    ("topo/old-soc-4gpu.txt", false, "-1 -1 -1 -1"),
    ("topo/pcie-4gpu.txt", false, "0 0 1 1"),
    ("topo/pcie-8gpu-switch-pairs.txt", false, "0 0 0 0 1 1 1 1"),
    ("topo/pcie-rtx4090-8gpu-2nic.txt", false, "0 0 0 0 1 1 1 1"),
    ("placement/topology.txt", false, "-1 -1 -1 -1 -1 -1 -1 -1"),
];

#[test]
fn every_real_matrix_comes_back_out_of_its_simulation() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data");
    if !data.is_dir() {
        return skip("the matrices of real machines", "there is no ../shared/data");
    }
    let build = |name| Built::new(&Node::parse(data.join(name).as_os_str()).unwrap());
    for (name, is_switched, numa_nodes) in CAPTURES {
        let built = build(name);
        assert_eq!(
            (built.is_switched(), &*built.numa_nodes()),
            (is_switched, numa_nodes),
            "{name}"
        );
        let text = fs::read_to_string(data.join(name)).unwrap().replace("SOC", "SYS");
        let count = built.snapshot.gpus.len();
        for (gpu, line) in text.lines().skip(1).take(count).enumerate() {
            let cells: Vec<_> = line.split_whitespace().skip(1).take(count).collect();
            assert_eq!(built.row(gpu), cells.join(" "), "{name}");
            assert!(line.split_whitespace().any(|word| word == built.sysfs(gpu, "local_cpulist")));
        }
        built.assert_bridges_agree_with_nvml();
    }

    let (real, built_in) = (build(CAPTURES[0].0), Built::new(&named("dgx1-v100")));
    for gpu in 0..8 {
        assert_eq!(real.gpu(gpu).peers, built_in.gpu(gpu).peers);
        assert_eq!(real.row(gpu), built_in.row(gpu));
    }
}
