//! Another process's pages, mapped into this one.

use std::os::fd::{AsRawFd, OwnedFd};

use crate::backend::cuda::{Api, Context, FILE_DESCRIPTOR, Grant, Location};
use crate::error::Result;
use crate::policy::BASE_PAGE;

/// A run of pages, which is unmapped on drop.
pub(crate) struct Import {
    api: &'static Api,
    pub(super) start: usize,
    /// The length of the range of addresses.
    room: usize,
    /// That of each page that is mapped so far.
    pages: Vec<usize>,
}

// SAFETY, for the calls below: the range and its pages are this value's own.
#[expect(clippy::undocumented_unsafe_blocks, reason = "one note serves them all")]
impl Import {
    pub(super) fn new(api: &'static Api, room: usize) -> Result<Self> {
        let mut start = 0;
        unsafe { api.cuMemAddressReserve(&mut start, room, BASE_PAGE, 0, 0) }?;
        Ok(Self { api, start, room, pages: Vec::new() })
    }

    pub(super) fn mapped(&self) -> usize {
        self.pages.iter().sum()
    }

    pub(super) fn append(&mut self, file: OwnedFd, len: usize) -> Result<()> {
        let (api, mut page) = (self.api, 0);
        unsafe {
            api.cuMemImportFromShareableHandle(
                &mut page,
                file.as_raw_fd() as usize,
                FILE_DESCRIPTOR,
            )
        }?;
        let mapped = unsafe { api.cuMemMap(self.start + self.mapped(), len, 0, page, 0) };
        // The mapping keeps the page.
        mapped.inspect(|()| self.pages.push(len)).and(unsafe { api.cuMemRelease(page) })
    }

    pub(super) fn open_to(&self, context: &Context) -> Result<()> {
        let grant = Grant::to(Location { kind: Location::DEVICE, id: context.device });
        unsafe { self.api.cuMemSetAccess(self.start, self.mapped(), &grant, 1) }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let (Ok(_relaxed), mut address) = (self.api.relax(), self.start) else { return };
        for &len in &self.pages {
            // SAFETY: the page is mapped there, and no work can touch it.
            _ = unsafe { self.api.cuMemUnmap(address, len) };
            address += len;
        }
        // SAFETY: the range is ours.
        _ = unsafe { self.api.cuMemAddressFree(self.start, self.room) };
    }
}
