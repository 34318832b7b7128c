//! The one registry of global pools, by the handle of their context.

use crate::backend::cuda::{Cuda, Handle};
use crate::error::Result;
use crate::list::GrowingList;
use crate::pool::{Builder, Pool};

/// A pool here is never dropped, and holds its context, so the context's handle stays its own. A reset
/// passes the handle to a new context, which gets a new pool.
static POOLS: GrowingList<(Handle, Pool)> = GrowingList::new();

/// The pool of a context. It asks the driver whether a pool's context was reset, unless `is_known` can tell
/// that it is the caller's.
#[inline]
pub(crate) fn find(context: Handle, is_known: impl Fn(&Cuda) -> bool) -> Option<&'static Pool> {
    let is_current = |cuda: &Cuda| is_known(cuda) || !cuda.0.context.was_reset();
    let found = POOLS.iter().find(|(own, pool)| *own == context && is_current(pool.backend()));
    found.map(|(_, pool)| pool)
}

/// The pool of the backend's context, and whether it is the one that `builder` describes.
#[cold]
pub(crate) fn install(builder: Builder, cuda: Cuda) -> Result<(&'static Pool, bool)> {
    let context = cuda.0.context.clone();
    let mut new = Some((context.handle, builder.for_global().build(cuda)?));
    let is_its_pool = |(_, pool): &(_, Pool)| pool.backend().0.context.is(&context);
    let (_, pool) = POOLS.find_or_add(is_its_pool, || new.take().expect("once"));
    Ok((pool, new.is_none()))
}
