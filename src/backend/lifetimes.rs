//! Keeps a program from ending a context while the pool is calling the driver in it.
//!
//! A program keeps its own calls in a context apart from that context's end, but it knows nothing of the pool's:
//! those of a background thread, or of a call that looks at every context.

use std::cell::Cell;
use std::sync::PoisonError;

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard};

use crate::process::PerProcess;
use crate::thread::ThreadId;

static LOCK: PerProcess<ShardedLock<()>> = PerProcess::new();

thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

/// The thread is inside the pool until this drops.
#[must_use]
pub(crate) struct Inside {
    _shared: Option<ShardedLockReadGuard<'static, ()>>,
}

impl Inside {
    /// No context ends meanwhile.
    #[inline]
    pub(crate) fn holding_contexts() -> Self {
        // A thread's first use of this takes the loader's lock, whose holder may be ending a context.
        ThreadId::current();
        let is_outermost = DEPTH.replace(DEPTH.get() + 1) == 0;
        let hold = || LOCK.get().read().unwrap_or_else(PoisonError::into_inner);
        Self { _shared: is_outermost.then(hold) }
    }

    /// For a drop of the program's own objects, which may release a context under the pool's locks.
    pub(crate) fn dropping() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self { _shared: None }
    }

    pub(crate) fn is_now() -> bool {
        DEPTH.get() > 0
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

/// Runs a step that may end a context, while no thread holds them. The caller is not inside the pool.
pub(crate) fn exclusively<R>(step: impl FnOnce() -> R) -> R {
    let _alone = LOCK.get().write().unwrap_or_else(PoisonError::into_inner);
    step()
}
