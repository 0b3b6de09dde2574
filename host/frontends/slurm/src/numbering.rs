//! Which device each of Slurm's indexes stands for, and where `gres.conf` and the node differ.

use std::collections::BTreeSet;

use hostler_core::{DeviceNumber, Inventory, Scope, and_list};

use crate::config::MANAGER;
use crate::gres_conf::Gres;
use crate::layout::{Layout, files_of};

/// Orders the file's devices as slurmd does. It goes through the node's `Gres=`, and takes as many
/// devices of each type from the file as that counts. Any others do not exist for Slurm.
pub fn numbered(listed: &[Gres], counts: &str) -> Vec<Gres> {
    let (mut rest, mut numbered) = (listed.to_vec(), Vec::new());
    for (kind, count) in gpu_counts(counts) {
        let is_its = |gres: &mut Gres| {
            kind.is_none_or(|kind| {
                gres.kind.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(kind))
            })
        };
        numbered.extend(rest.extract_if(.., is_its).take(count));
    }
    numbered
}

/// Reads `gpu:a100:2(S:0,2),nic:1,gpu:t4:1`. The parentheses hold sockets.
fn gpu_counts(counts: &str) -> Vec<(Option<&str>, usize)> {
    let mut found = Vec::new();
    for item in counts.split(',') {
        let item = item.split('(').next().unwrap_or_default();
        match Vec::from_iter(item.split(':'))[..] {
            ["gpu"] => found.push((None, 1)),
            ["gpu", only] => found.push(only.parse().map_or((Some(only), 1), |it| (None, it))),
            ["gpu", kind, .., count] => found.push((Some(kind), count.parse().unwrap_or(0))),
            _ => {}
        }
    }
    found
}

/// Whether the order of the file is Slurm's, whatever the node's `Gres=` says.
pub fn has_one_type(listed: &[Gres]) -> bool {
    listed.iter().all(|gres| gres.kind == listed[0].kind)
}

/// The position of a listed device, or why no job may be given it.
pub fn locate(inventory: &Inventory, gres: &Gres) -> Result<usize, String> {
    let devices = inventory.devices();
    let files = BTreeSet::from_iter(gres.files.iter().cloned());
    let has_own_file = |&at: &usize| {
        devices[at].nodes.iter().any(|it| it.scope == Scope::Exclusive && files.contains(&it.path))
    };
    let is_exact = |&at: &usize| BTreeSet::from_iter(files_of(&devices[at])) == files;
    let found = Vec::from_iter((0..devices.len()).filter(has_own_file));
    let Some(at) = found.iter().copied().find(is_exact).or(found.first().copied()) else {
        let file = gres.files.first().map(|it| it.to_string_lossy()).unwrap_or_default();
        return Err(format!("gres.conf lists {file}, which belongs to no device of this node"));
    };
    let device = &devices[at];
    let why = if inventory.owner(at) != Some(MANAGER) {
        "which is not Slurm's"
    } else if devices.iter().any(|it| it.parent.as_ref() == Some(&device.id)) {
        "which is partitioned now"
    } else if !is_exact(&at) {
        "but not with exactly its device nodes"
    } else {
        return Ok(at);
    };
    Err(format!("gres.conf lists {}, {why}", device.label()))
}

/// The nodes of the listed devices. Slurm leaves all others open to every job.
pub fn listed_nodes(inventory: &Inventory, listed: &[Gres]) -> BTreeSet<DeviceNumber> {
    let own = listed.iter().filter_map(|gres| locate(inventory, gres).ok());
    own.flat_map(|at| &inventory.devices()[at].nodes).filter_map(|it| it.number).collect()
}

/// Each way in which the file differs from what it should say.
pub fn differences(inventory: &Inventory, listed: &[Gres], layout: &Layout) -> Vec<String> {
    let located = Vec::from_iter(listed.iter().map(|gres| locate(inventory, gres)));
    let mut differences = Vec::from_iter(located.iter().filter_map(|it| it.clone().err()));
    let in_file = |at: usize| located.iter().position(|it| *it == Ok(at)).map(|it| &listed[it]);
    let mut note = |what: &str, differs: &dyn Fn(Option<&Gres>, &Gres) -> bool| {
        let devices = layout.devices.iter().filter(|(at, wanted)| differs(in_file(*at), wanted));
        let labels = Vec::from_iter(devices.map(|(at, _)| inventory.devices()[*at].label()));
        if !labels.is_empty() {
            differences.push(format!("gres.conf {what} {}", and_list(labels)));
        }
    };
    note("lacks", &|found, wanted| {
        found.is_none() && !listed.iter().any(|it| it.files.contains(&wanted.files[0]))
    });
    note("has another type for", &|found, wanted| found.is_some_and(|it| it.kind != wanted.kind));
    note("has other cores for", &|found, wanted| found.is_some_and(|it| it.cores != wanted.cores));
    note("has other links for", &|found, wanted| found.is_some_and(|it| it.links != wanted.links));
    differences
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::cores::Sockets;
    use crate::gres_conf::parse;
    use crate::layout::tests::inventory;

    #[test]
    fn order_of_the_nodes_line_goes_before_that_of_the_file() {
        let text = "Name=gpu Type=a File=/0\nName=gpu Type=B File=/[1-2]\nName=gpu Type=a File=/3";
        let listed = parse(text, "n").unwrap();
        let order = |counts| {
            let files = numbered(&listed, counts).into_iter().flat_map(|it| it.files);
            String::from_iter(files.map(|it| it.display().to_string()))
        };
        assert_eq!(order("gpu:a:2,gpu:b:2"), "/0/3/1/2");
        assert_eq!(order("nic:1,gpu:b:2(S:0,2),gpu:a:2(S:1)"), "/1/2/0/3");
        assert_eq!(order("gpu:b:1,gpu:a"), "/1/0");
        assert_eq!(order("gpu:4(S:0-1)"), "/0/1/2/3");
        assert_eq!(order("(null)"), "");
    }

    #[test]
    fn every_difference_from_the_node_is_named() {
        let inventory = inventory(&[("gpu", "a"); 4], Vec::new());
        let layout = Layout::new(&inventory, &Config::default(), &Sockets::default());
        let right = Vec::from_iter(layout.devices.iter().map(|(_, gres)| gres.clone()));
        assert_eq!(differences(&inventory, &right, &layout), [""; 0]);
        let text = "Name=gpu Type=a File=/dev/d0\nName=gpu Type=a File=/dev/d9\n\
                    Name=gpu Type=b MultipleFiles=/dev/all,/dev/d1 Cores=0";
        assert_eq!(
            differences(&inventory, &parse(text, "n").unwrap(), &layout),
            [
                "gres.conf lists gpu 0, but not with exactly its device nodes",
                "gres.conf lists /dev/d9, which belongs to no device of this node",
                "gres.conf lacks gpu 2 and gpu 3",
                "gres.conf has another type for gpu 1",
                "gres.conf has other cores for gpu 1",
            ]
        );
    }
}
