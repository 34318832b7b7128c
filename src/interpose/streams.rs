//! The program's streams, and its captures.
//!
//! A stream that has had a block is kept until the pool lets go of it, whenever the program destroys it.
//! So its frees need no event, and its handle cannot pass to another stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::abi::{Answer, Call, SUCCESS, Status, is_default};
use super::contexts::Owner;
use super::library::api;
use crate::backend::StreamKind;
use crate::backend::cuda::{
    BareStream, Handle, change_captures, may_be_capturing, unless_capturing,
};
use crate::sync::unmodelled::RwLock;

type Kept = (&'static Owner, Arc<BareStream>);

static KEPT: RwLock<BTreeMap<Handle, Kept>> = RwLock::new(BTreeMap::new());

/// A created stream that can be the home of blocks. A green context may end before its streams do, so
/// those cannot.
pub(super) fn keep(handle: Handle) -> Option<Kept> {
    let known = KEPT.read().get(&handle).filter(|it| !it.0.context.was_reset()).cloned();
    known.or_else(|| {
        let (api, mut green) = (api()?, 0);
        // SAFETY: the program has named the stream. A driver that lacks the call has no green contexts.
        _ = unsafe { api.cuStreamGetCtx_v2(handle, &mut 0, &mut green) };
        let owner = owner_of(handle).filter(|_| green == 0)?;
        let mut kept = KEPT.write();
        kept.retain(|_, (owner, _)| !owner.context.was_reset());
        let new = || (owner, BareStream::new(&owner.context, handle, StreamKind::Kept));
        Some(kept.entry(handle).or_insert_with(new).clone())
    })
}

/// Any stream, for the length of the call that names it.
pub(super) fn borrow(handle: Handle) -> Option<Arc<BareStream>> {
    Some(BareStream::new(&owner_of(handle)?.context, handle, StreamKind::Borrowed))
}

fn owner_of(handle: Handle) -> Option<&'static Owner> {
    match is_default(handle) {
        true => Owner::current(),
        // SAFETY: the program has named the stream.
        false => Owner::of(unsafe { api()?.stream_context(handle) }.ok()?),
    }
}

pub(super) fn destroy(handle: Handle) -> Answer {
    let (_, stream) = KEPT.write().remove(&handle).filter(|it| !it.0.context.was_reset())?;
    stream.destroy_on_drop();
    Some(SUCCESS)
}

pub(super) fn begin_capture(call: &Call<impl Fn() -> Status>) -> Answer {
    Some(change_captures(|| {
        let status = call.forward();
        (status, isize::from(status == SUCCESS))
    }))
}

/// A capture that has failed ends with an error, and so does a call that ends none.
pub(super) fn end_capture(call: &Call<impl Fn() -> Status>, stream: Handle) -> Answer {
    let stream = call.stream(stream);
    Some(change_captures(|| {
        let (was_capturing, status) = (may_be_capturing(stream), call.forward());
        (status, -isize::from(was_capturing && !may_be_capturing(stream)))
    }))
}

/// A stream that waits for a captured event joins that capture.
pub(super) fn wait_for_event(call: &Call<impl Fn() -> Status>) -> Answer {
    unless_capturing(|| ()).is_none().then(|| change_captures(|| (call.forward(), 0)))
}
