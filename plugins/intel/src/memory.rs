//! The size of a GPU's own memory. Linux's drivers give it to programs by an ioctl, and only some
//! versions show it in a file.

use hostler_sdk::files;

use crate::functions::Gpu;

/// Lines like `drm/0000:03:00.0/vram0 12809404416`, one for each tile.
const REGIONS: &str = "/sys/fs/cgroup/dmem.capacity";

/// In bytes.
pub fn size(gpu: &Gpu) -> Option<i64> {
    let size = of_regions(gpu).or_else(|| quota(gpu)).or_else(|| of_intels_own_driver(gpu));
    size.filter(|&bytes| bytes > 0)
}

fn of_regions(gpu: &Gpu) -> Option<i64> {
    let regions = files::fields(REGIONS, ' ').ok()?;
    let prefix = format!("drm/{}/vram", gpu.function.address);
    let own = regions.iter().filter(|(name, _)| name.starts_with(&prefix));
    let sizes: Vec<i64> = own.map(|(_, size)| size.parse().ok()).collect::<Option<_>>()?;
    let (first, others) = sizes.split_first()?;
    others.iter().try_fold(*first, |sum, &size| sum.checked_add(size))
}

/// What its physical function has given to a virtual one.
fn quota(gpu: &Gpu) -> Option<i64> {
    let physical = gpu.function.physical()?;
    let links = files::numbered(&physical.entry().path, "virtfn").ok()?;
    let is_own =
        |link: &str| files::resolve(link).is_ok_and(|it| it.ends_with(&gpu.function.address));
    let (number, _) = links.iter().find(|(_, link)| is_own(link))?;
    // The links count from 0, and the driver from 1.
    physical.entry().parse(&format!("sriov_admin/vf{}/profile/vram_quota", u64::from(*number) + 1))
}

/// Intel ships an `i915` of its own for data center cards. With several tiles, the file is
/// ambiguous.
fn of_intels_own_driver(gpu: &Gpu) -> Option<i64> {
    if gpu.tiles() == 1 { gpu.card()?.parse("lmem_total_bytes") } else { None }
}
