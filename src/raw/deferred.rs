//! Freed blocks whose streams could not be fenced, since another thread had announced a capture.

use std::mem::{ManuallyDrop, take};
use std::time::{Duration, Instant};

use super::devices::Device;
use super::error::Result;
use crate::allocator::{Block, Held, Origin};
use crate::backend::cuda::unless_capturing;
use crate::error::Error::OutOfMemory;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::unmodelled::{AtomicBool, AtomicU64, Mutex, MutexGuard};

/// PyTorch announces a `MemPool` as it does a capture, and that can last as long as the program.
const MOST_BYTES: usize = 512 << 20;
const MOST_BLOCKS: usize = 4096;
/// Other threads can take what a release has freed, and defer it again.
const RETRY_FOR: Duration = Duration::from_secs(1);

/// They count as live until they are released.
#[derive(Default)]
pub struct Deferred {
    blocks: Mutex<Vec<Block<'static>>>,
    /// The next request is to release them.
    is_due: AtomicBool,
    /// A request that needs the memory waits here for another thread's release.
    releasing: Mutex<()>,
    /// How many releases have freed anything.
    releases: AtomicU64,
}

impl Deferred {
    pub(super) fn push(&self, block: Block<'static>) {
        // A recorded stream may have joined the block's capture since, and no fence covers that work.
        pooled(&block).inspect(|held| held.outlast_own_graph());
        let mut blocks = self.blocks.lock();
        blocks.push(block);
        if blocks.len() > MOST_BLOCKS || blocks.iter().map(Block::len).sum::<usize>() > MOST_BYTES {
            self.is_due.store(true, Relaxed);
        }
    }

    /// A capture has ended. If another thread is releasing, which may take a wait, this leaves the rest to the
    /// next request.
    pub fn release_unless_capturing(&self) -> Result<()> {
        if unless_capturing(|| ()).is_some() && !self.blocks.lock().is_empty() {
            match self.releasing.try_lock() {
                Some(releasing) => self.release_with(releasing)?,
                None => self.is_due.store(true, Relaxed),
            }
        }
        Ok(())
    }

    /// Makes a request, and releases the blocks if they are many or it needs their memory. That may take a
    /// wait, which is why a free leaves it to this.
    #[inline]
    pub fn yielding_to<R>(
        &self,
        mut request: impl FnMut() -> crate::error::Result<R>,
    ) -> Result<R> {
        if self.is_due.load(Relaxed) {
            self.release()?;
        }
        let mut first_failure = None;
        loop {
            let releases = self.releases.load(Acquire);
            let outcome = request();
            if matches!(outcome, Err(OutOfMemory(_)))
                && first_failure.get_or_insert_with(Instant::now).elapsed() < RETRY_FOR
            {
                self.release()?;
                if self.releases.load(Acquire) != releases {
                    continue;
                }
            }
            return Ok(outcome?);
        }
    }

    /// The blocks outlast all that is queued on any device, since their streams may be gone by now. During a
    /// capture that takes a wait. If it fails, they are leaked.
    pub fn release(&self) -> Result<()> {
        self.release_with(self.releasing.lock())
    }

    fn release_with(&self, _releasing: MutexGuard<()>) -> Result<()> {
        self.is_due.store(false, Relaxed);
        let blocks = take(&mut *self.blocks.lock());
        if blocks.is_empty() {
            return Ok(());
        }
        let blocks = ManuallyDrop::new(blocks);
        let held = blocks.iter().filter_map(pooled);
        for device in Device::opened() {
            let context = device.context().handle;
            match device.fence()? {
                Some(fence) => held.clone().for_each(|it| it.outlast(context, fence.clone())),
                None => device.wait_until_idle()?,
            }
        }
        // A home on the legacy stream would take those fences for its own, and not wait for them.
        held.for_each(|it| it.leave_home());
        drop(ManuallyDrop::into_inner(blocks));
        self.releases.fetch_add(1, Release);
        Ok(())
    }
}

fn pooled<'a>(block: &'a Block<'static>) -> Option<&'a Held<'static>> {
    match &block.0 {
        Origin::Pooled(held) => Some(held),
        _ => None,
    }
}
