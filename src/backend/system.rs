//! Pageable memory, from the operating system. No GPU driver is involved.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use memmap2::{MmapMut, MmapOptions};

use super::{Page, Segment, Source};
use crate::error::{Error, Result, code};
use crate::sync::unmodelled::{Mutex, OnceLock};

/// The machine's physical memory, or `isize::MAX` where it is not known.
fn memory_size() -> usize {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` has no preconditions.
        let (pages, size) =
            unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        if pages > 0 && size > 0 {
            return pages as usize * size as usize;
        }
    }
    isize::MAX as usize
}

/// How much of the machine's memory this process may use, within its control groups' limits.
pub(crate) fn memory_allowed() -> usize {
    static ALLOWED: OnceLock<usize> = OnceLock::new();
    *ALLOWED.get_or_init(|| {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        cgroup_limits(Path::new("/sys/fs/cgroup"), &groups).fold(memory_size(), usize::min)
    })
}

/// The memory limits of the groups that `/proc/self/cgroup` lists, and of all groups above them.
fn cgroup_limits(root: &Path, groups: &str) -> impl Iterator<Item = usize> {
    let files =
        groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => Some(("", group, "memory.max")),
            ("memory", group) => Some(("memory", group, "memory.limit_in_bytes")),
            _ => None,
        });
    files.flat_map(move |(mount, group, file)| {
        let read = move |group| fs::read_to_string(root.join(mount).join(group).join(file));
        Path::new(group).ancestors().filter_map(move |group| read(group).ok()?.trim().parse().ok())
    })
}

/// Anonymous mappings, which the system backs as they are touched. So to create or map a page is to
/// do nothing, and to unmap one is to let the system take it.
pub(crate) struct System {
    capacity: usize,
    /// By the address that was handed out.
    mappings: Mutex<BTreeMap<usize, MmapMut>>,
}

impl System {
    pub(crate) fn new() -> Self {
        Self { capacity: memory_size(), mappings: Mutex::default() }
    }
}

impl Source for System {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn origin(&self) -> usize {
        0
    }

    /// Addresses count as memory under `ulimit -v` and `mlockall`, so the heap starts with few, and doubles them.
    fn address_budget(&self) -> usize {
        4 << 20
    }

    fn check_paging(&self, _: usize) -> Result<()> {
        if cfg!(unix) { Ok(()) } else { Err(Error::Unsupported("mappings are committed whole")) }
    }

    fn reserve_addresses(&self, len: usize, align: usize) -> Result<usize> {
        let mapping = MmapOptions::new().len(len + align).no_reserve_swap().map_anon();
        let mut mapping =
            mapping.map_err(|_| Error::Driver { call: "mmap", code: code::OUT_OF_MEMORY })?;
        let start = mapping.as_mut_ptr().expose_provenance().next_multiple_of(align);
        self.mappings.lock().insert(start, mapping);
        Ok(start)
    }

    fn free_addresses(&self, start: usize, _: usize) -> Result<()> {
        self.mappings.lock().remove(&start);
        Ok(())
    }

    fn create_page(&self, _: usize) -> Result<Page> {
        Ok(Page(0))
    }

    fn release_page(&self, _: Page) -> Result<()> {
        Ok(())
    }

    fn map(&self, _: usize, _: usize, _: &Page) -> Result<()> {
        Ok(())
    }

    fn open(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    #[cfg_attr(not(unix), allow(unused_variables))]
    fn unmap(&self, address: usize, size: usize) -> Result<()> {
        // SAFETY: the page is ours and nobody holds it. If the system declines, as it does for
        // locked memory, the page merely stays resident.
        #[cfg(unix)]
        unsafe {
            libc::madvise(
                std::ptr::with_exposed_provenance_mut(address),
                size,
                libc::MADV_DONTNEED,
            );
        }
        Ok(())
    }

    fn allocate_segment(&self, len: usize, _: Segment) -> Result<usize> {
        self.reserve_addresses(len, 1)
    }

    fn free_segment(&self, start: usize, len: usize, _: Segment) -> Result<()> {
        self.free_addresses(start, len)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_control_groups_limit_is_the_least_on_its_path() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "4000\n"),
            ("job/step/memory.max", "max\n"),
            ("other/memory.max", "5\n"),
            ("memory/memory.limit_in_bytes", "3000\n"),
        ] {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
        }
        let limit = |groups| cgroup_limits(root.path(), groups).min();
        assert_eq!(limit("0::/job/step\n"), Some(4000));
        assert_eq!(limit("5:cpu:/other\n4:memory:/docker/hidden\n"), Some(3000));
        assert_eq!(limit("0::/\n"), None);
    }
}
