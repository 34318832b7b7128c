//! `cuIpcGetMemHandle` and its kin. The driver has no such handle for mapped pages, so these are our own.

use std::collections::BTreeMap;
use std::io;

use super::abi::{Answer, Pointer, SUCCESS, answer};
use super::contexts::Owner;
use super::import::Import;
use super::index::{self, Memory};
use super::{export, free};
use crate::backend::RawStream;
use crate::error::{Error, Result, code};
use crate::residency::Residency;
use crate::sync::unmodelled::Mutex;

const MAGIC: [u8; 16] = *b"stratapool ipc 1";

/// In place of a `CUipcMemHandle`. The driver refuses it.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IpcHandle {
    magic: [u8; 16],
    token: export::Token,
    address: usize,
    len: usize,
    id: u64,
    unused: u64,
}

/// A handle that is open in some context.
struct Open {
    handle: IpcHandle,
    owner: &'static Owner,
    /// It is closed as often as it was opened.
    count: usize,
}

/// By the block's address here.
static OPEN: Mutex<BTreeMap<usize, Open>> = Mutex::new(BTreeMap::new());

fn unreachable(_: io::Error) -> Error {
    Error::Driver { call: "sharing a block", code: code::INVALID_VALUE }
}

pub(super) fn get(out: Pointer<IpcHandle>, address: usize) -> Answer {
    let found = index::visit(address, |start, entry| {
        matches!(&entry.memory, Memory::Device(it) if matches!(it.residency(), Residency::Device { .. }))
            .then(|| (start, entry.len, entry.id(), entry.owner))
    });
    let (Some((address, len, id, owner)), Some(out)) = (found?, out.present()) else {
        return Some(code::INVALID_VALUE);
    };
    if owner.opened()?.pool.device_store().heap().backing().paging().is_err() {
        // The driver's handle opens at the start of the segment.
        let is_first = export::page_at(&owner.context, address).is_ok_and(|it| it.start == address);
        return (!is_first).then_some(code::NOT_SUPPORTED);
    }
    let token = export::listen().map_err(unreachable);
    answer(
        token.map(|token| out.set(IpcHandle { magic: MAGIC, token, address, len, id, unused: 0 })),
    )
}

pub(super) fn open(out: Pointer<usize>, handle: IpcHandle) -> Answer {
    out.present().filter(|_| handle.magic == MAGIC)?;
    let Some(owner) = Owner::of_stream(RawStream::LEGACY).filter(|_| !export::is_own(handle.token))
    else {
        return Some(code::INVALID_CONTEXT);
    };
    let mut all = OPEN.lock();
    all.retain(|_, open| !open.owner.context.was_reset());
    let is_same = |open: &Open| open.handle == handle && std::ptr::eq(open.owner, owner);
    if let Some((&address, open)) = all.iter_mut().find(|(_, open)| is_same(open)) {
        open.count += 1;
        out.set(address);
        return Some(SUCCESS);
    }
    answer(import(handle, owner).map(|(address, import)| {
        index::insert(address, handle.len, owner, Memory::Imported(import));
        all.insert(address, Open { handle, owner, count: 1 });
        out.set(address);
    }))
}

fn import(handle: IpcHandle, owner: &Owner) -> Result<(usize, Import)> {
    let _entered = owner.context.enter()?;
    let mut next = export::request(handle.token, handle.address, handle.id).map_err(unreachable)?;
    let export::Page { file, len, run } = next().map_err(unreachable)?;
    let mut import = Import::new(owner.context.api, run.len())?;
    import.append(file, len)?;
    while import.mapped() < run.len() {
        let page = next().map_err(unreachable)?;
        import.append(page.file, page.len)?;
    }
    import.open(owner)?;
    Ok((import.start + handle.address - run.start, import))
}

pub(super) fn close(address: usize) -> Answer {
    let mut all = OPEN.lock();
    let open = all.get_mut(&address).filter(|open| !open.owner.context.was_reset())?;
    open.count -= 1;
    if open.count > 0 {
        return Some(SUCCESS);
    }
    all.remove(&address);
    drop(all);
    let entry = index::take(address, |memory| matches!(memory, Memory::Imported(_)))?;
    match free::wait_for(entry.owner.users()) {
        Err(Error::Exiting) => Some(SUCCESS),
        waited => answer(waited),
    }
}
