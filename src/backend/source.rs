//! What a heap needs of whoever has the memory.

use super::Driver;
use crate::error::Result;

/// A page of physical memory, which has no address until it is mapped.
#[derive(Debug)]
pub(crate) struct Page(pub u64);

/// The kinds of memory that come with an address of their own, and go back only whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Plain,
    WriteCombined,
    /// Pinned memory by the quick route: huge pages of the system's, registered with the driver.
    Huge,
}

/// One kind of memory: a device's, pinned, or pageable. Calls may be slow, and come one at a time.
pub(crate) trait Source: Send + Sync {
    /// No request above this can ever succeed.
    fn capacity(&self) -> usize;
    /// How much address space to reserve at first.
    fn address_budget(&self) -> usize;
    /// Whether pages of this size can be mapped here. The error says why not.
    fn check_paging(&self, page_size: usize) -> Result<()>;

    fn reserve_addresses(&self, len: usize, align: usize) -> Result<usize>;
    fn free_addresses(&self, start: usize, len: usize) -> Result<()>;
    fn create_page(&self, size: usize) -> Result<Page>;
    fn release_page(&self, page: Page) -> Result<()>;
    /// Maps a page, which may be mapped elsewhere too. It is of no use until it is opened.
    fn map(&self, address: usize, size: usize, page: &Page) -> Result<()>;
    /// Lets this device, and every peer, use a run of mapped pages.
    fn open(&self, start: usize, len: usize) -> Result<()>;
    /// Does not wait for queued work.
    fn unmap(&self, address: usize, size: usize) -> Result<()>;

    fn allocate_segment(&self, len: usize, kind: Segment) -> Result<usize>;
    fn free_segment(&self, start: usize, len: usize, kind: Segment) -> Result<()>;

    /// Lets another device use every segment, and the pages that are opened from now on.
    fn add_peer(&self, _peer: &dyn Driver, _paged: bool) -> Result<()> {
        Ok(())
    }
}
