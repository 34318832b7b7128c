//! Checked mode's watch on pinned memory that the CPU is reading.
//!
//! A graph's launch, or a copy into a bare slice, writes with no word to the pool. So a read guard takes a
//! copy of its values, and they must be the same when it drops. A guard can be dropped long after its
//! borrow has ended, so any later use of the block through the pool ends the watch with no verdict.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::damage::Checker;
use crate::process::ForkEpoch;
use crate::stats::{Allocation, Damage};
use crate::sync::unmodelled::Mutex;

/// The bytes that a part of a block had.
struct Snapshot {
    block: Allocation,
    part: Range<usize>,
    bytes: Arc<[u8]>,
}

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
    /// The part is host memory of the block, and [`forget`](Self::forget) is called before that is freed.
    pub(super) unsafe fn watch(self: &Arc<Self>, block: Allocation, part: Range<usize>) -> Reading {
        // SAFETY: the caller's promise.
        let (address, bytes) = (block.address, Arc::<[u8]>::from(unsafe { bytes_of(&part) }));
        self.watched.lock().insert(address, Snapshot { block, part, bytes: bytes.clone() });
        Reading { readers: self.clone(), address, bytes }
    }

    pub(super) fn forget(&self, address: u64) {
        self.watched.lock().remove(&address);
    }

    /// Reports the blocks that have changed, each once.
    pub(super) fn verify_all(&self) {
        self.watched.lock().retain(|_, snapshot| self.verify(snapshot));
    }

    /// The caller holds the lock, so the block cannot be freed meanwhile.
    fn verify(&self, Snapshot { block, part, bytes: before }: &Snapshot) -> bool {
        // SAFETY: a watched block is live.
        let now = unsafe { bytes_of(part) };
        if now == &**before {
            return true;
        }
        let mut changed = (0..now.len()).filter(|&at| now[at] != before[at]);
        if let Some(first) = changed.next() {
            let offset = (part.start - block.address as usize + first) as isize;
            let (allocation, bytes) = (block.clone(), 1 + changed.count());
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
        if let Some(snapshot) = watched.get(&self.address)
            && Arc::ptr_eq(&snapshot.bytes, &self.bytes)
        {
            self.readers.verify(snapshot);
            watched.remove(&self.address);
        }
    }
}

/// # Safety
///
/// The part is live host memory for as long as the slice is used.
unsafe fn bytes_of(part: &Range<usize>) -> &[u8] {
    let start = std::ptr::with_exposed_provenance(part.start);
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, part.len()) }
}
