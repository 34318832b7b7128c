//! `cuIpcGetMemHandle` and its kin. The driver has no such handle for mapped pages, so these are our own.

use std::collections::BTreeMap;

use super::abi::{Answer, Pointer, SUCCESS, answer};
use super::contexts::{self, Owner};
use super::free;
use super::index::{self, Memory};
use crate::backend::RawStream;
use crate::error::{Error, code};
use crate::raw::sharing::{Exporter, IpcHandle, page_at};
use crate::residency::Residency;
use crate::sync::unmodelled::Mutex;

static EXPORTER: Exporter = Exporter::new(|address, id| {
    index::visit(address, |start, entry| {
        let is_it =
            matches!(entry.memory, Memory::Device(_)) && (start, entry.id()) == (address, id);
        is_it.then_some((&*entry.owner.context, entry.len))
    })?
});

/// A handle that is open in some context.
struct Open {
    handle: IpcHandle,
    owner: &'static Owner,
    /// It is closed as often as it was opened.
    count: usize,
}

/// By the block's address here.
static OPEN: Mutex<BTreeMap<usize, Open>> = Mutex::new(BTreeMap::new());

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
        let is_first = page_at(&owner.context, address).is_ok_and(|it| it.start == address);
        return (!is_first).then_some(code::NOT_SUPPORTED);
    }
    answer(EXPORTER.handle(address, len, id).map(|handle| out.set(handle)))
}

pub(super) fn open(out: Pointer<usize>, handle: IpcHandle) -> Answer {
    out.present().filter(|_| !handle.is_foreign())?;
    let Some(owner) = Owner::of_stream(RawStream::LEGACY).filter(|_| !EXPORTER.has_made(handle))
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
    let peers = contexts::live().into_iter().map(|peer| &peer.context);
    answer(handle.open(&owner.context, peers).map(|(address, import)| {
        index::insert(address, handle.len, owner, Memory::Imported(import));
        all.insert(address, Open { handle, owner, count: 1 });
        out.set(address);
    }))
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
