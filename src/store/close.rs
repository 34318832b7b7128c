//! The end of a store, which waits for its last block and for the work queued on its memory.
#![forbid(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::Store;
use crate::process::before_exit;
use crate::sync::Backoff;

/// The one strong handle to a store. Dropping it closes the store.
pub(crate) struct StoreOwner(Option<Arc<Store>>);

impl StoreOwner {
    pub(crate) fn new(store: Store) -> Self {
        let store = Arc::new(store);
        super::watched::introduce(&store);
        Self(Some(store))
    }
}

impl Deref for StoreOwner {
    type Target = Store;

    #[inline]
    fn deref(&self) -> &Store {
        self.0.as_deref().expect("present until dropped")
    }
}

impl Drop for StoreOwner {
    fn drop(&mut self) {
        let Some(store) = self.0.take() else { return };
        if store.shared.fork_epoch.is_inherited() {
            return std::mem::forget(store);
        }
        store.warn_of_leaks();
        // No lease can begin any more, so each lane's count only falls from here.
        for lane in store.lanes.iter() {
            let mut state = lane.lock();
            if state.leases > 0 {
                state.keep_alive = Some(store.clone());
            }
        }
        store.heap.backing().begin_closing();
        _ = store.trim();
        store.end_watch();
        match Arc::into_inner(store) {
            Some(store) if store.heap.reserved() == 0 => store.heap.backing().close(),
            Some(store) => wind_down_elsewhere(store),
            None => {}
        }
    }
}

/// Drops the reference that a lane held for its last lease.
#[cold]
pub(super) fn release_after_drop(store: Arc<Store>) {
    if let Some(store) = Arc::into_inner(store) {
        wind_down_elsewhere(store);
    }
}

fn wind_down_elsewhere(store: Store) {
    // Pageable memory needs no driver, and loom knows no threads but its own.
    let here = store.shared.driver.is_none() || cfg!(loom);
    // If the thread cannot start, or the process exits first, the memory leaks. That is safe.
    let store = ManuallyDrop::new(store);
    if here {
        wind_down(store);
    } else {
        _ = std::thread::Builder::new().name("stratapool-close".into()).spawn(|| wind_down(store));
    }
}

fn wind_down(store: ManuallyDrop<Store>) {
    let mut backoff = Backoff::new(if cfg!(loom) { Duration::ZERO } else { Duration::MAX });
    while before_exit(|| store.trim_once()).is_ok_and(|busy| busy == Ok(true)) && backoff.pause() {}
    _ = before_exit(|| {
        let store = ManuallyDrop::into_inner(store);
        if store.heap.reserved() == 0 {
            store.heap.backing().close();
        } else {
            // Work may still touch what is left, and dropping its source could free it.
            std::mem::forget(store);
        }
    });
}
