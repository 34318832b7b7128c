//! Pageable memory, from the operating system. No GPU driver is involved.

use std::collections::BTreeMap;

use memmap2::{MmapMut, MmapOptions};

use super::{Page, Segment, Source};
use crate::error::{Error, Result, code};
use crate::sync::unmodelled::Mutex;

/// The machine's physical memory, or `isize::MAX` where it is not known.
pub(crate) fn memory_size() -> usize {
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

    /// Modest, since a program may have thousands of host pools.
    fn address_budget(&self) -> usize {
        1 << 30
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
