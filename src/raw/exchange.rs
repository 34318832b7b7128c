//! The blocks that this process shares with others, and those of theirs that it has open.

use std::collections::BTreeMap;

use super::blocks::Blocks;
use super::devices::Device;
use super::error::{Error, Result};
use super::sharing::{Exporter, Import, IpcHandle, page_at};
use crate::process::check_running;
use crate::residency::Residency;
use crate::sync::unmodelled::Mutex;

static EXPORTER: Exporter = Exporter::new(|address, id| {
    let block = Blocks::get().ok()?.identify(address)?;
    ((block.start, block.id) == (address, id)).then(|| (&**block.device.context(), block.len))
});

/// By the block's address here.
static OPEN: Mutex<BTreeMap<usize, (&Device, Import)>> = Mutex::new(BTreeMap::new());

/// How another process can get at an address.
pub struct Shared {
    /// `None` in a segment, for which the driver has a handle.
    pub handle: Option<IpcHandle>,
    /// From where the handle opens to the address.
    pub offset: usize,
}

impl Blocks {
    /// Offers other processes the device block that holds `address`, until it is freed.
    pub fn share(&self, address: usize) -> Result<Shared> {
        let block = self.identify(address).ok_or(Error::UnknownPointer(address))?;
        if !matches!(block.residency, Residency::Device { .. }) {
            let text = "memory that has overflowed or is asleep cannot be shared";
            return Err(crate::error::Error::Config(text.into()).into());
        }
        if block.device.pool.device_store().heap().backing().paging().is_err() {
            let segment = page_at(block.device.context(), address)?;
            return Ok(Shared { handle: None, offset: address - segment.start });
        }
        let handle = EXPORTER.handle(block.start, block.len, block.id)?;
        Ok(Shared { handle: Some(handle), offset: address - block.start })
    }

    /// Maps another process's block, and returns its address here.
    pub fn open_shared(&self, handle: IpcHandle, ordinal: usize) -> Result<usize> {
        let device = self.open(ordinal)?;
        let (address, import) =
            handle.open(device.context(), Device::opened().map(Device::context))?;
        OPEN.lock().insert(address, (device, import));
        Ok(address)
    }

    /// Unmaps it, once the device's queued work has run.
    pub fn close_shared(&self, address: usize) -> Result<()> {
        let open = OPEN.lock().remove(&address);
        let (device, import) = open.ok_or(Error::UnknownPointer(address))?;
        if check_running().is_err() {
            std::mem::forget(import);
            return Ok(());
        }
        let import = std::mem::ManuallyDrop::new(import);
        device.wait_until_idle().map(|()| drop(std::mem::ManuallyDrop::into_inner(import)))
    }
}
