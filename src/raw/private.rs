//! PyTorch's private pools: memory that keeps its addresses while a graph may touch it, and in which a block
//! can be made live again at the address that it once had.

use std::collections::VecDeque;
use std::ops::Range;

use super::blocks::{Blocks, DEVICE_ALIGN};
use super::chunks::{Chunks, Lane};
use super::devices::Device;
use super::error::{Error, Result};
use crate::backend::Fence;
use crate::backend::cuda::Handle;
use crate::policy::{BASE_PAGE, SMALL};
use crate::sync::unmodelled::Mutex;

/// One for all private pools, whose chunks would otherwise lodge among blocks that come and go. A partition
/// for each would cost every small graph a range of addresses and a large page.
const PARTITION: &str = "private pools";

/// A freed block goes only to its own stream. The pool's chunks are blocks of the device's pool.
pub struct PrivatePool {
    device: &'static Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    chunks: Chunks,
    /// Freed blocks that other streams have used, oldest first. There is no fence during a capture.
    pending: VecDeque<(usize, Option<Fence>)>,
}

/// A new block.
pub struct Carved {
    /// Its first address.
    pub address: usize,
    /// If the pool grew, the length of the new chunk, which starts there too.
    pub new_chunk: Option<usize>,
}

impl PrivatePool {
    /// It holds nothing until it is used.
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { device: Blocks::get()?.open(ordinal)?, state: Mutex::default() })
    }

    /// `size` is not 0. The stream is only a name here, and may be capturing.
    pub fn allocate(&self, size: usize, stream: Handle) -> Result<Carved> {
        let len = size.min(isize::MAX as usize).next_multiple_of(DEVICE_ALIGN);
        let lane = Lane { stream, is_small: len <= SMALL };
        let mut state = self.state.lock();
        self.poll(&mut state)?;
        if let Some(address) = state.chunks.take(lane, len) {
            return Ok(Carved { address, new_chunk: None });
        }
        // Growth may wait for another thread's free.
        drop(state);
        let chunk = len.next_multiple_of(BASE_PAGE);
        let address = Blocks::get()?.idle(chunk, self.device.ordinal(), Some(PARTITION))?;
        self.state.lock().chunks.add(lane, address..address + chunk, len);
        Ok(Carved { address, new_chunk: Some(chunk) })
    }

    /// Frees a block that only its own stream has used.
    pub fn free(&self, address: usize) -> Result<()> {
        self.state.lock().chunks.give_back(address).ok_or(Error::UnknownPointer(address))
    }

    /// Frees a block once all that is queued on the device has run.
    pub fn free_later(&self, address: usize) -> Result<()> {
        let mut state = self.state.lock();
        state.pending.push_back((address, None));
        self.poll(&mut state)
    }

    /// Gives the blocks that a capture has left pending their fence, so that the next one can have them.
    pub fn fence(&self) -> Result<()> {
        self.poll(&mut self.state.lock())
    }

    /// Makes a free range a block again.
    pub fn claim(&self, address: usize, size: usize) -> Result<()> {
        let range = address..address + size.next_multiple_of(DEVICE_ALIGN);
        self.settle(&range)?;
        self.state.lock().chunks.claim(range).ok_or(Error::UnknownPointer(address))
    }

    /// Gives up a chunk that has no block, for the caller to pass to [`Blocks::free_when_idle`].
    pub fn detach_chunk(&self) -> Result<Option<usize>> {
        self.settle(&(0..usize::MAX))?;
        Ok(self.state.lock().chunks.remove_unused())
    }

    fn poll(&self, State { chunks, pending }: &mut State) -> Result<()> {
        if pending.back().is_some_and(|(_, fence)| fence.is_none()) {
            let fence = self.device.fence()?;
            let unfenced = pending.iter_mut().rev().take_while(|(_, fence)| fence.is_none());
            unfenced.for_each(|(_, slot)| slot.clone_from(&fence));
        }
        while let Some((address, Some(fence))) = pending.front()
            && fence.has_passed()?
        {
            chunks.give_back(*address);
            pending.pop_front();
        }
        Ok(())
    }

    /// Waits until no block in `range` is pending. A capture under way may still need the others to be.
    fn settle(&self, range: &Range<usize>) -> Result<()> {
        let State { chunks, pending } = &mut *self.state.lock();
        let starts = chunks.piece_start(range.start)..range.end;
        if pending.iter().any(|(address, _)| starts.contains(address)) {
            self.device.wait_until_idle()?;
            pending.retain(|&(it, _)| starts.contains(&it).then(|| chunks.give_back(it)).is_none());
        }
        Ok(())
    }
}
