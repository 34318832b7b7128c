//! Partitions and growable blocks, by name, address and stream handle.

use std::sync::Arc;

use super::blocks::Blocks;
use super::devices::{Caller, Device};
use super::error::Result;
use crate::allocator::Block;
use crate::backend::RawStream;
use crate::backend::cuda::{Handle, raw_handle};
use crate::error::Error;
use crate::pool::{Partition, PartitionGuard};
use crate::request::{Access, Request};
use crate::sync::unmodelled::Mutex;

/// A partition's name, and a stream of its device.
type Visit = (Arc<str>, RawStream);

/// A handle is a stream of the pool's for each kind of caller.
static ENTERED: Mutex<Vec<(Visit, [PartitionGuard; 2])>> = Mutex::new(Vec::new());

impl Blocks {
    /// A partition of a device's global pool.
    pub fn partition(&self, name: &str, ordinal: usize) -> Result<Partition> {
        Ok(self.open(ordinal)?.pool.partition(name))
    }

    /// Serves a stream from a partition, until [`leave`](Self::leave).
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub unsafe fn enter(&self, name: &str, ordinal: usize, stream: Handle) -> Result<()> {
        let device = self.open(ordinal)?;
        // SAFETY: the caller's promise.
        let state = unsafe { device.state_of(stream) }?;
        // SAFETY: as above.
        let homes = unsafe {
            [device.home(state, Caller::Program)?, device.home(state, Caller::Framework)?]
        };
        let guards = homes.map(|home| device.pool.partition(name).enter_any(&*home));
        ENTERED.lock().push((visit(name, device, stream), guards));
        Ok(())
    }

    /// Undoes one call of [`enter`](Self::enter).
    pub fn leave(&self, name: &str, ordinal: usize, stream: Handle) -> Result<()> {
        let (visit, mut entered) = (visit(name, self.open(ordinal)?, stream), ENTERED.lock());
        let place = entered.iter().rposition(|(other, _)| *other == visit);
        let unknown =
            || Error::Config(format!("the stream has not entered the partition {name:?}").into());
        drop(entered.remove(place.ok_or_else(unknown)?));
        Ok(())
    }

    /// An empty block of device memory, which can be [resized](Self::resize) up to `most` bytes.
    ///
    /// # Safety
    ///
    /// The stream is alive, and stays so for each resize.
    pub unsafe fn growable(&self, most: usize, ordinal: usize, stream: Handle) -> Result<usize> {
        let device = self.open(ordinal)?;
        // SAFETY: the caller's promise.
        let state = unsafe { device.state_of(stream) }?;
        // SAFETY: as above.
        let home = unsafe { device.home(state, Caller::Program) }?;
        let block = device
            .pool
            .device_store()
            .allocate_growable(&*home, &Request::new(most, Access::gpu(&*home)))?;
        Ok(self.keep(Block::owning(block), Some(device), Some((state, Caller::Program))))
    }
}

fn visit(name: &str, device: &Device, stream: Handle) -> Visit {
    (name.into(), RawStream::new(device.pool.backend().0.context.handle, raw_handle(stream)))
}
