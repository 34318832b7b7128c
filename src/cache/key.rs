//! Whom a cache serves.

use crate::backend::StreamKey;
use crate::heap::PartitionId;
use crate::thread::ThreadId;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    stream: StreamKey,
    /// One more than the capture's id, or 0.
    capture: u64,
    pub partition: PartitionId,
    /// One more than the index of the one thread that allocates here, or 0.
    pub(super) thread: u32,
}

impl Key {
    pub(crate) const VACANT: Self = Self::of_stream([u64::MAX; 2]);

    #[inline(always)]
    pub(crate) const fn of_stream(stream: StreamKey) -> Self {
        Self { stream, capture: 0, partition: 0, thread: 0 }
    }

    /// For host memory.
    #[inline(always)]
    pub(crate) fn of_this_thread() -> Self {
        Self::of_stream([0; 2]).on_this_thread()
    }

    #[inline(always)]
    pub(crate) fn on_this_thread(self) -> Self {
        Self { thread: ThreadId::current().index() as u32 + 1, ..self }
    }

    #[inline(always)]
    pub(crate) fn in_partition(self, partition: PartitionId) -> Self {
        Self { partition, ..self }
    }

    pub(crate) fn in_capture(self, id: u64) -> Self {
        Self { capture: id + 1, ..self }
    }

    /// Never 0.
    #[inline(always)]
    pub(super) fn hash(self) -> u64 {
        let rest = u64::from(self.thread) << 32 | u64::from(self.partition);
        let words =
            [self.stream[1].rotate_left(20), self.capture.rotate_left(40), rest.rotate_left(20)];
        words.into_iter().fold(self.stream[0], |a, b| a ^ b).wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1
    }
}
