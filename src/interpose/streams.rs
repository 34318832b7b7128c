//! The program's streams.
//!
//! A stream that has had a block is kept until the pool lets go of it, whenever the program destroys it.
//! So its frees need no event, and its handle cannot pass to another stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::abi::{Answer, SUCCESS, is_default};
use super::captures;
use super::contexts::Owner;
use super::library::api;
use crate::backend::StreamKind;
use crate::backend::cuda::{BareStream, Handle};
use crate::sync::unmodelled::RwLock;

type Kept = (&'static Owner, Arc<BareStream>);

static KEPT: RwLock<BTreeMap<Handle, Kept>> = RwLock::new(BTreeMap::new());

/// A created stream that can be the home of blocks. A green context may end before its streams do, so
/// those cannot.
pub(super) fn keep(handle: Handle) -> Option<Kept> {
    let known = KEPT.read().get(&handle).filter(|it| !it.0.context.was_reset()).cloned();
    known.or_else(|| {
        // SAFETY: the program has named the stream.
        let is_green = unsafe { api()?.is_of_green_context(handle) };
        let owner = Owner::of_stream(handle).filter(|_| !is_green)?;
        let mut kept = KEPT.write();
        if kept.get(&handle).is_some_and(|(earlier, _)| earlier.context.was_reset()) {
            kept.remove(&handle);
        }
        let new = || (owner, BareStream::new(&owner.context, handle, StreamKind::Kept));
        Some(kept.entry(handle).or_insert_with(new).clone())
    })
}

/// A stream, for the length of the call that names it. The pool cannot name a green context's default ones.
pub(super) fn borrow(handle: Handle) -> Option<Arc<BareStream>> {
    let owner = if is_default(handle) { Owner::current() } else { Owner::of_stream(handle) };
    Some(BareStream::new(&owner?.context, handle, StreamKind::Borrowed))
}

pub(super) fn destroy(handle: Handle) -> Answer {
    captures::abandon(handle);
    let (_, stream) = KEPT.write().remove(&handle).filter(|it| !it.0.context.was_reset())?;
    stream.destroy_on_drop();
    Some(SUCCESS)
}
