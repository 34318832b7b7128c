//! The one registry of global pools, by the handle of their context.

use crate::backend::cuda::{Cuda, Handle};
use crate::error::Result;
use crate::list::GrowingList;
use crate::pool::{Builder, Pool};

/// A pool here is never dropped, and holds its context, so the context's handle stays its own.
static POOLS: GrowingList<(Handle, Pool)> = GrowingList::new();

#[inline]
pub(crate) fn find(context: Handle) -> Option<&'static Pool> {
    POOLS.iter().find(|(own, _)| *own == context).map(|(_, pool)| pool)
}

/// The pool of the backend's context, and whether it is the one that `builder` describes.
#[cold]
pub(crate) fn install(builder: Builder, cuda: Cuda) -> Result<(&'static Pool, bool)> {
    let context = cuda.0.context.handle;
    let mut new = Some((context, builder.for_global().build(cuda)?));
    let (_, pool) = POOLS.find_or_add(|(own, _)| *own == context, || new.take().expect("once"));
    Ok((pool, new.is_none()))
}
