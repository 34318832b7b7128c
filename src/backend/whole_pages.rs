//! Segments that are one page each.
//!
//! The driver refuses a fill that spans two host pages, and a program that takes its block for device memory
//! fills it as it likes. So no block of overflow may span two. Unlike `cuMemHostAlloc`'s, these segments come
//! and go without a stall.

use std::collections::BTreeMap;

use super::driver::{Page, Segment, Source};
use crate::error::{Error, Result};
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicUsize, Mutex};

const NO_PAGING: Error = Error::Unsupported("each page is a segment of its own");

pub(crate) struct WholePages {
    source: Box<dyn Source>,
    unit: usize,
    /// By address.
    pages: Mutex<BTreeMap<usize, Page>>,
    lost: AtomicUsize,
}

impl WholePages {
    /// `unit` is the size of the source's smallest page.
    pub(crate) fn new(source: Box<dyn Source>, unit: usize) -> Self {
        Self { source, unit, pages: Mutex::default(), lost: AtomicUsize::new(0) }
    }

    fn on_lost(&self, len: usize) {
        self.lost.fetch_add(len, Ordering::Relaxed);
    }

    /// The page is not mapped.
    fn give_back(&self, start: usize, len: usize, page: Option<Page>) {
        if page.is_some_and(|page| self.source.release_page(page).is_err()) {
            self.on_lost(len);
        }
        _ = self.source.free_addresses(start, len);
    }
}

impl Source for WholePages {
    fn capacity(&self) -> usize {
        self.source.capacity()
    }

    fn origin(&self) -> usize {
        self.source.origin()
    }

    fn holds(&self, address: usize) -> bool {
        self.source.holds(address)
    }

    fn segment_unit(&self) -> usize {
        self.unit
    }

    fn take_lost_bytes(&self) -> usize {
        self.lost.swap(0, Ordering::Relaxed)
    }

    fn allocate_segment(&self, len: usize, _: Segment) -> Result<usize> {
        let source = &self.source;
        let start = source.reserve_addresses(len, self.unit)?;
        let page = source.create_page(len).inspect_err(|_| self.give_back(start, len, None))?;
        if let Err(error) = source.map(start, len, &page) {
            self.give_back(start, len, Some(page));
            return Err(error);
        }
        self.pages.lock().insert(start, page);
        let undo = |_: &Error| {
            _ = self.free_segment(start, len, Segment::Plain).map_err(|_| self.on_lost(len))
        };
        source.open(start, len).inspect_err(undo).map(|()| start)
    }

    fn free_segment(&self, start: usize, len: usize, _: Segment) -> Result<()> {
        self.source.unmap(start, len)?;
        let page = self.pages.lock().remove(&start);
        self.give_back(start, len, page);
        Ok(())
    }

    fn address_budget(&self) -> usize {
        0
    }

    fn check_paging(&self, _: usize) -> Result<()> {
        Err(NO_PAGING)
    }

    fn reserve_addresses(&self, _: usize, _: usize) -> Result<usize> {
        Err(NO_PAGING)
    }

    fn free_addresses(&self, _: usize, _: usize) -> Result<()> {
        Err(NO_PAGING)
    }

    fn create_page(&self, _: usize) -> Result<Page> {
        Err(NO_PAGING)
    }

    fn release_page(&self, _: Page) -> Result<()> {
        Err(NO_PAGING)
    }

    fn map(&self, _: usize, _: usize, _: &Page) -> Result<()> {
        Err(NO_PAGING)
    }

    fn open(&self, _: usize, _: usize) -> Result<()> {
        Err(NO_PAGING)
    }

    fn unmap(&self, _: usize, _: usize) -> Result<()> {
        Err(NO_PAGING)
    }
}
