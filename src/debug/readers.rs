//! Checked mode's watch on pinned memory that the CPU is reading.
//!
//! A graph's launch, or a copy into a bare slice, writes with no word to the pool. So a read guard takes a
//! copy of its values, and they must be the same when it drops. A guard can be dropped long after its
//! borrow has ended, so any later use of the block through the pool ends the watch with no verdict.

use std::collections::HashMap;
use std::sync::Arc;

use super::damage::Checker;
use crate::process::ForkEpoch;
use crate::stats::{Allocation, Damage};
use crate::sync::unmodelled::Mutex;

/// A block, and the bytes that it had.
type Snapshot = (Allocation, Arc<[u8]>);

/// The watched blocks, by address.
pub(super) struct Readers {
    checker: Arc<Checker>,
    fork_epoch: ForkEpoch,
    watched: Mutex<HashMap<u64, Snapshot>>,
}

/// Part of a read guard.
pub(crate) struct Reading {
    readers: Arc<Readers>,
    address: u64,
    bytes: Arc<[u8]>,
}

impl Readers {
    pub(super) fn new(checker: Arc<Checker>) -> Arc<Self> {
        Arc::new(Self { checker, fork_epoch: ForkEpoch::now(), watched: Mutex::default() })
    }

    /// # Safety
    ///
    /// The block is host memory, and [`forget`](Self::forget) is called before it is freed.
    pub(super) unsafe fn watch(self: &Arc<Self>, block: Allocation) -> Reading {
        // SAFETY: the caller's promise.
        let (address, bytes) = (block.address, Arc::<[u8]>::from(unsafe { bytes_of(&block) }));
        self.watched.lock().insert(address, (block, bytes.clone()));
        Reading { readers: self.clone(), address, bytes }
    }

    pub(super) fn forget(&self, address: u64) {
        self.watched.lock().remove(&address);
    }

    /// Reports the blocks that have changed, each once.
    pub(super) fn verify_all(&self) {
        self.watched.lock().retain(|_, (block, bytes)| self.verify(block, bytes));
    }

    /// The caller holds the lock, so the block cannot be freed meanwhile.
    fn verify(&self, block: &Allocation, before: &[u8]) -> bool {
        // SAFETY: a watched block is live.
        let now = unsafe { bytes_of(block) };
        if now == before {
            return true;
        }
        let mut changed = (0..now.len()).filter(|&at| now[at] != before[at]);
        if let Some(first) = changed.next() {
            let (allocation, offset, bytes) = (block.clone(), first as isize, 1 + changed.count());
            self.checker.add(|| vec![Damage { allocation, offset, bytes, was_being_read: true }]);
        }
        false
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if self.readers.fork_epoch.is_inherited() {
            return;
        }
        let mut watched = self.readers.watched.lock();
        if let Some((block, bytes)) = watched.get(&self.address)
            && Arc::ptr_eq(bytes, &self.bytes)
        {
            self.readers.verify(block, bytes);
            watched.remove(&self.address);
        }
    }
}

/// # Safety
///
/// The block is live host memory for as long as the slice is used.
unsafe fn bytes_of(block: &Allocation) -> &[u8] {
    let start = std::ptr::with_exposed_provenance(block.address as usize);
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, block.requested_bytes) }
}
