//! Device memory that another process maps. The driver has no IPC handle for mapped pages, so ours names a
//! socket from which the pages can be had.

mod export;
mod import;

use std::io;
use std::sync::Arc;

pub(crate) use export::page_at;
pub(crate) use import::Import;

use crate::backend::cuda::Context;
use crate::error::{Error, Result, code};
use crate::sync::unmodelled::Mutex;

const MAGIC: [u8; 16] = *b"stratapool ipc 1";

/// In place of a `CUipcMemHandle`, and of its size. The driver refuses it.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IpcHandle {
    magic: [u8; 16],
    token: export::Token,
    address: usize,
    pub(crate) len: usize,
    id: u64,
    unused: u64,
}

/// Gives the blocks of one index to the processes that have a handle.
pub(crate) struct Exporter {
    /// Its server's, once that has started.
    token: Mutex<Option<export::Token>>,
    find: export::Find,
}

fn unreachable(_: io::Error) -> Error {
    Error::Driver { call: "sharing a block", code: code::INVALID_VALUE }
}

impl Exporter {
    pub(crate) const fn new(find: export::Find) -> Self {
        Self { token: Mutex::new(None), find }
    }

    /// `id` tells the block from later ones at its address.
    pub(crate) fn handle(&self, address: usize, len: usize, id: u64) -> Result<IpcHandle> {
        let mut known = self.token.lock();
        let token = known.map_or_else(|| export::listen(self.find), Ok).map_err(unreachable)?;
        *known = Some(token);
        Ok(IpcHandle { magic: MAGIC, token, address, len, id, unused: 0 })
    }

    pub(crate) fn has_made(&self, handle: IpcHandle) -> bool {
        *self.token.lock() == Some(handle.token)
    }
}

impl IpcHandle {
    /// Whether it is the driver's own.
    pub fn is_foreign(self) -> bool {
        self.magic != MAGIC
    }

    /// Maps the block for `context`, and for those of `peers` that can reach it. Returns its address here.
    pub(crate) fn open<'a>(
        self,
        context: &Context,
        peers: impl Iterator<Item = &'a Arc<Context>>,
    ) -> Result<(usize, Import)> {
        let _entered = context.enter()?;
        let mut next = export::request(self.token, self.address, self.id).map_err(unreachable)?;
        let export::Page { file, len, run } = next().map_err(unreachable)?;
        let mut import = Import::new(context.api, run.len())?;
        import.append(file, len)?;
        while import.mapped() < run.len() {
            let page = next().map_err(unreachable)?;
            import.append(page.file, page.len)?;
        }
        import.open_to(context)?;
        peers.filter(|it| it.device != context.device).for_each(|peer| _ = import.open_to(peer));
        Ok((import.start + self.address - run.start, import))
    }
}
