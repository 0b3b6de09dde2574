//! Gives back the memory that this process no longer uses.

#![allow(unsafe_code)]

use procfs::process::{MMPermissions, MemoryMap, Process};

/// Keeps glibc's allocator from holding memory that [`trim_heap`] cannot reach.
///
/// Left alone, it raises both thresholds to suit the largest block that it has seen, so a heap can
/// keep tens of megabytes after one large answer. It also makes up to eight heaps for each core, and
/// the short-lived threads of a busy daemon leave a little more in each of them all the time.
pub fn limit_spare_heap() {
    #[cfg(target_env = "gnu")]
    for (parameter, value) in [
        (libc::M_MMAP_THRESHOLD, 256 << 10),
        (libc::M_TRIM_THRESHOLD, 256 << 10),
        (libc::M_ARENA_MAX, 2),
    ] {
        // SAFETY: these parameters only tune the allocator, and it takes its own lock.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Returns the heap's free pages to the kernel. Threads that allocate meanwhile may have to wait.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Unmaps the pages of this program's code and constants. Those that it uses again are mapped
/// again, so only what the start alone needed stays unmapped.
///
/// The pages remain in the page cache, where the kernel may reclaim them as any unmapped file's.
pub fn unmap_program() {
    let Ok(maps) = Process::myself().and_then(|process| process.smaps()) else { return };
    let own_code = unmap_program as fn() as usize as u64;
    let has_own_code = |map: &&MemoryMap| (map.address.0..map.address.1).contains(&own_code);
    let Some(program) = maps.iter().find(has_own_code).filter(|map| map.inode != 0) else { return };
    for map in maps.iter().filter(|map| (map.dev, map.inode) == (program.dev, program.inode)) {
        // Relocations and a debugger's breakpoints are in private copies, which would be lost.
        let is_unchanged = ["Anonymous", "Swap"].map(|key| map.extension.map.get(key));
        if is_unchanged == [Some(&0); 2] && !map.perms.contains(MMPermissions::WRITE) {
            let (start, end) = map.address;
            // SAFETY: the range is read-only and equals its file, so it reads the same afterwards.
            unsafe { libc::madvise(start as _, (end - start) as usize, libc::MADV_DONTNEED) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    const PAGE: usize = 4096;
    static CONSTANTS: [u8; 2048 * PAGE] = [7; 2048 * PAGE];
    /// The loader writes this address, into pages that it then makes read-only.
    static RELOCATED: &[u8] = &CONSTANTS;

    fn is_mapped(byte: &u8) -> bool {
        use procfs::process::{MemoryPageFlags, PageInfo};
        let page = std::ptr::from_ref(byte).addr() / procfs::page_size() as usize;
        let info = Process::myself().unwrap().pagemap().unwrap().get_info(page).unwrap();
        matches!(info, PageInfo::MemoryPage(flags) if flags.contains(MemoryPageFlags::PRESENT))
    }

    #[test]
    fn constants_are_unmapped_and_read_the_same_afterwards() {
        let middle = || &black_box(&RELOCATED)[1024 * PAGE];
        assert!(*black_box(middle()) == 7 && is_mapped(middle()));
        unmap_program();
        assert!(!is_mapped(middle()));
        assert_eq!(*black_box(middle()), 7);
    }
}
