//! Addresses and pages that the CPU can touch.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE};

use crate::status::{OUT_OF_MEMORY, Result, require};

const BLANK: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// Addresses of the process. The CPU faults on each until it is opened, as it does on device memory.
pub struct Addresses {
    pub start: usize,
    pub len: usize,
    /// The start and the length before alignment.
    whole: (usize, usize),
}

impl Addresses {
    pub fn reserve(len: usize, align: usize) -> Result<Self> {
        let padded = len.checked_add(align).ok_or(OUT_OF_MEMORY)?;
        // SAFETY: the system chooses addresses that nothing else has.
        let base = unsafe { libc::mmap(null_mut(), padded, PROT_NONE, BLANK, -1, 0) };
        require(base != MAP_FAILED, OUT_OF_MEMORY)?;
        let base = base.expose_provenance();
        Ok(Self { start: base.next_multiple_of(align), len, whole: (base, padded) })
    }

    pub fn contains(&self, start: usize, len: usize) -> bool {
        start.checked_sub(self.start).is_some_and(|at| at.saturating_add(len) <= self.len)
    }

    pub fn open(&self, start: usize, len: usize) -> Result {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the part is this object's own.
        require(unsafe { libc::mprotect(self.part(start, len), len, access) } == 0, OUT_OF_MEMORY)
    }

    pub fn map(&self, start: usize, page: &HostPage) -> Result {
        self.replace(start, page.len, libc::MAP_SHARED, PAGES.as_raw_fd(), page.offset)
    }

    pub fn unmap(&self, start: usize, len: usize) -> Result {
        self.replace(start, len, BLANK, -1, 0)
    }

    fn replace(&self, start: usize, len: usize, flags: i32, file: i32, offset: i64) -> Result {
        let part = self.part(start, len);
        // SAFETY: the part is this object's own.
        let mapped = unsafe { libc::mmap(part, len, PROT_NONE, flags | MAP_FIXED, file, offset) };
        require(mapped != MAP_FAILED, OUT_OF_MEMORY)
    }

    fn part(&self, start: usize, len: usize) -> *mut libc::c_void {
        assert!(self.contains(start, len));
        with_exposed_provenance_mut(start)
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: the range is this object's own.
        unsafe { libc::munmap(with_exposed_provenance_mut(self.whole.0), self.whole.1) };
    }
}

/// One sparse file has all host pages, since a file for each would use up the descriptors.
static PAGES: LazyLock<File> = LazyLock::new(file_in_memory);

pub fn file_in_memory() -> File {
    // SAFETY: the name ends with a zero.
    let file = unsafe { libc::memfd_create(c"sim-driver".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(file >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    unsafe { File::from_raw_fd(file) }
}

/// The contents of a host page, which are the same at every address that it is mapped at.
pub struct HostPage {
    offset: i64,
    len: usize,
}

impl HostPage {
    /// The caller holds the driver's lock, so the file only grows.
    pub fn new(len: usize) -> Result<Self> {
        static END: AtomicU64 = AtomicU64::new(0);
        let offset = END.fetch_add(len as u64, Ordering::Relaxed);
        PAGES.set_len(offset + len as u64).map_err(|_| OUT_OF_MEMORY)?;
        Ok(Self { offset: offset as i64, len })
    }
}

impl Drop for HostPage {
    fn drop(&mut self) {
        let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: no mapping of the page is left. If the system declines, the page stays resident.
        unsafe { libc::fallocate(PAGES.as_raw_fd(), punch, self.offset, self.len as i64) };
    }
}
