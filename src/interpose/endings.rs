//! The start and the end of contexts, and memory that the driver wants back.

use super::abi::{Answer, Call, Pointer, SUCCESS, Status};
use super::captures;
use super::contexts::{self, Owner};
use super::index::{INDEX, Memory};
use super::pinning::drop_spares;
use crate::backend::cuda::Handle;
use crate::backend::lifetimes::{Inside, exclusively};
use crate::error::code::OUT_OF_MEMORY;
use crate::store::{Store, trim_all};
use crate::sync::unmodelled::Mutex;

/// The device of each reference to a primary context that the program has been seen to take.
static RETAINED: Mutex<Vec<i32>> = Mutex::new(Vec::new());

/// Makes a call on the driver. If that is short of memory, it gets what the pools do not need, and
/// another try.
#[inline]
pub(super) fn forward_making_room(call: &Call<impl Fn() -> Status>) -> Status {
    let mut status = call.forward();
    for make_room in [trim_all, wait_and_trim] {
        if status == OUT_OF_MEMORY && make_room() {
            status = call.forward();
        }
    }
    status
}

/// The driver's own free would have waited for this work already.
fn wait_and_trim() -> bool {
    let _inside = Inside::holding_contexts();
    let is_waiting = |store: &Store| {
        let usage = store.usage();
        usage.pending_bytes + usage.cached_bytes > store.headroom().map_or(0, |it| it.stranded)
    };
    let holds_some = |owner: &&Owner| owner.opened().is_some_and(|it| it.stores().any(is_waiting));
    contexts::live().into_iter().filter(holds_some).for_each(|owner| _ = owner.wait());
    drop_spares(|_| true) | trim_all()
}

/// A context that never allocates can still use the memory of others.
pub(super) fn start(call: &Call<impl Fn() -> Status>, context: Pointer<Handle>) -> Answer {
    let status = forward_making_room(call);
    if status == SUCCESS {
        // The handle may be that of a context which ended by a call that is not one of the entry points.
        contexts::on_ended(None);
        context.get().map(Owner::of);
    }
    Some(status)
}

pub(super) fn retain(
    call: &Call<impl Fn() -> Status>,
    context: Pointer<Handle>,
    device: i32,
) -> Answer {
    start(call, context)
        .inspect(|&status| _ = (status == SUCCESS).then(|| RETAINED.lock().push(device)))
}

/// One that is surely not the last need not wait for other threads.
pub(super) fn release(call: &Call<impl Fn() -> Status>, device: i32) -> Answer {
    let mut retained = RETAINED.lock();
    retained.iter().position(|&other| other == device).map(|place| retained.swap_remove(place));
    let may_be_last = !retained.contains(&device);
    drop(retained);
    may_be_last.then(|| end(call, None))?
}

pub(super) fn enable_peer(call: &Call<impl Fn() -> Status>, peer: Handle) -> Answer {
    Some(
        call.then(|| {
            _ = Owner::of(peer).zip(Owner::current()).map(|(peer, own)| peer.on_visitor(own))
        }),
    )
}

pub(super) fn attach(call: &Call<impl Fn() -> Status>, context: Pointer<Handle>) -> Answer {
    Some(call.then(|| _ = context.get().and_then(Owner::of).map(Owner::on_attached)))
}

pub(super) fn detach(call: &Call<impl Fn() -> Status>, context: Handle) -> Answer {
    let is_last =
        Owner::current().is_some_and(|it| it.context.handle == context && !it.on_detached());
    end(call, is_last.then_some(context))
}

/// A call that ends the context `destroyed`, or that may end a primary one.
pub(super) fn end(call: &Call<impl Fn() -> Status>, destroyed: Option<Handle>) -> Answer {
    let end = || call.then(|| contexts::on_ended(destroyed));
    call.inside.take();
    // The pool itself has let go of the context, and holds locks that clearing up would need.
    if Inside::is_now() {
        return Some(end());
    }
    let (status, _inside) = (exclusively(end), Inside::holding_contexts());
    clear_up();
    Some(status)
}

/// Frees what the driver would have freed with the contexts that have ended: all but stream-ordered memory.
pub(super) fn clear_up() {
    for owner in contexts::take_ended() {
        let is_its = |other: &Owner| std::ptr::eq(other, owner);
        drop(INDEX.extract(|it| is_its(it.owner) && !matches!(it.memory, Memory::Ordered(..))));
        drop_spares(is_its);
        captures::on_context_ended(owner);
        retire(owner);
    }
}

pub(super) fn retire(ended: &Owner) {
    if let Some(opened) = ended.opened() {
        opened.stores().chain([opened.pool.host().store()]).for_each(Store::retire);
    }
}
