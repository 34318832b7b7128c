//! Freed blocks whose streams could not be fenced, since another thread had announced a capture.

use std::mem::{ManuallyDrop, take};

use super::devices::Device;
use super::error::Result;
use crate::allocator::{Block, Origin};
use crate::backend::cuda::unless_capturing;
use crate::sync::unmodelled::Mutex;

/// PyTorch announces a `MemPool` as it does a capture, and that can last as long as the program.
const MOST_BYTES: usize = 512 << 20;
const MOST_BLOCKS: usize = 4096;

/// They count as live until they are released.
#[derive(Default)]
pub struct Deferred(Mutex<Vec<Block<'static>>>);

impl Deferred {
    pub(super) fn push(&self, block: Block<'static>) {
        self.0.lock().push(block);
    }

    /// A capture has ended.
    pub fn release_unless_capturing(&self) -> Result<()> {
        unless_capturing(|| ()).map_or(Ok(()), |()| self.release())
    }

    pub(super) fn release_if_large(&self) -> Result<()> {
        let is_large = |blocks: &[Block]| {
            blocks.len() > MOST_BLOCKS || blocks.iter().map(Block::len).sum::<usize>() > MOST_BYTES
        };
        if is_large(&self.0.lock()) { self.release() } else { Ok(()) }
    }

    /// The blocks outlast all that is queued on any device, since their streams may be gone by now. During
    /// a capture that takes a wait. If it fails, they are leaked.
    fn release(&self) -> Result<()> {
        let blocks = take(&mut *self.0.lock());
        if blocks.is_empty() {
            return Ok(());
        }
        let blocks = ManuallyDrop::new(blocks);
        for device in Device::opened() {
            let Some(fence) = device.fence()? else {
                device.wait_until_idle()?;
                continue;
            };
            for block in blocks.iter() {
                if let Origin::Pooled(held) = &block.0 {
                    held.outlast(device.context().handle, fence.clone());
                }
            }
        }
        drop(ManuallyDrop::into_inner(blocks));
        Ok(())
    }
}
