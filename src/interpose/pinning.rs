//! Host memory that starts pageable, and is pinned in place once the GPU needs it.
//!
//! To unpin memory stalls the GPU, and a copy cannot span two registrations. So a block that was pinned
//! stays pinned and whole after its free, as a *spare* for a request of about its size.

use std::collections::VecDeque;

use super::contexts::Owner;
use crate::error::Result;
use crate::policy::{BASE_PAGE, MOST_SPARE_PINNED};
use crate::pool::Pool;
use crate::request::{Access, Request};
use crate::store::RawBlock;
use crate::sync::unmodelled::Mutex;

/// The oldest comes first.
static SPARES: Mutex<VecDeque<Pinnable>> = Mutex::new(VecDeque::new());

pub(super) struct Pinnable {
    /// Whole pages of the system's, since two registrations cannot share one.
    block: RawBlock,
    owner: &'static Owner,
    pool: &'static Pool,
    is_pinned: bool,
}

impl Pinnable {
    pub(super) fn new(owner: &'static Owner, pool: &'static Pool, len: usize) -> Result<Self> {
        let mut spares = SPARES.lock();
        let fits = |spare: &Self| {
            std::ptr::eq(spare.owner, owner)
                && spare.block.len().checked_sub(len).is_some_and(|over| over <= len / 4)
        };
        if let Some(spare) = spares.iter().rposition(fits).and_then(|place| spares.remove(place)) {
            return Ok(spare);
        }
        drop(spares);
        let page = rustix::param::page_size();
        let whole = len.checked_next_multiple_of(page).unwrap_or(len);
        let block = pool.allocate_raw(&Request::new(whole, Access::Cpu).align(page))?;
        // Huge pages are pinned fifteen times as fast. The heap's own are aligned as those are.
        let start = block.address() / BASE_PAGE * BASE_PAGE;
        let span = (block.address() + whole).next_multiple_of(BASE_PAGE) - start;
        // SAFETY: this advice changes no contents.
        unsafe { libc::madvise(start as _, span, libc::MADV_HUGEPAGE) };
        Ok(Self { block, owner, pool, is_pinned: false })
    }

    pub(super) fn address(&self) -> usize {
        self.block.address()
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Memory that cannot be pinned stays pageable, and its copies are merely slower.
    pub(super) fn pin(&mut self) {
        const PORTABLE_AND_MAPPED: u32 = 1 | 2;
        let (context, len) = (&self.owner.context, self.block.len());
        let fits = || self.take_from_limit(len as isize);
        if !(fits() || drop_spares(|_| true) && fits()) {
            return;
        }
        // SAFETY: the pages stay mapped until they are unregistered.
        let register = |_entered| unsafe {
            context.api.cuMemHostRegister_v2(self.block.address(), len, PORTABLE_AND_MAPPED)
        };
        self.is_pinned = context.enter().and_then(register).is_ok();
        if !self.is_pinned {
            self.take_from_limit(-(len as isize));
        }
    }

    /// What is pinned here lowers the limit of the pool's own pinned memory. Returns false if it cannot.
    fn take_from_limit(&self, bytes: isize) -> bool {
        static CHANGING: Mutex<()> = Mutex::new(());
        let _changing = CHANGING.lock();
        self.pool.pinned_store().heap().limit().is_none_or(|limit| {
            let lower = limit.checked_add_signed(-bytes);
            lower.is_some_and(|lower| self.pool.set_pinned_limit(lower).is_ok())
        })
    }

    /// No work can touch the block. If it is pinned, the program has just waited for the GPU, or else it
    /// came from the spares.
    pub(super) fn free(self) {
        if !self.is_pinned {
            return;
        }
        let mut spares = SPARES.lock();
        spares.push_back(self);
        let (mut bytes, mut surplus) =
            (spares.iter().map(|it| it.block.len()).sum::<usize>(), Vec::new());
        while bytes > MOST_SPARE_PINNED {
            surplus.extend(spares.pop_front().inspect(|oldest| bytes -= oldest.block.len()));
        }
        drop(spares);
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        let context = &self.owner.context;
        if !self.is_pinned || context.was_reset() {
            return;
        }
        // SAFETY: `pin` registered this address, and no work can touch the block.
        let unregister =
            |_entered| unsafe { context.api.cuMemHostUnregister(self.block.address()) };
        match context.enter().and_then(unregister) {
            Ok(()) => _ = self.take_from_limit(-(self.block.len() as isize)),
            Err(_) => self.block.lose_track(),
        }
    }
}

/// Unpins the spares of the contexts that are picked, and says whether there were any.
pub(super) fn drop_spares(is_picked: impl Fn(&Owner) -> bool) -> bool {
    let mut spares = SPARES.lock();
    let (going, staying): (VecDeque<_>, _) =
        spares.drain(..).partition(|spare| is_picked(spare.owner));
    *spares = staying;
    drop(spares);
    !going.is_empty()
}
