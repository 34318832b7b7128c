//! The end of a store, which waits for its last block and for the work queued on its memory.
#![forbid(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::tiers::Tiers;
use super::{snapshot, trim};
use crate::cache::Cache;
use crate::process::before_exit;
use crate::stats::Share;
use crate::sync::{Backoff, Ordering};

/// The reference that a cache holds for its blocks, once the store itself is gone.
struct Orphan(Option<Arc<Tiers>>);

impl Drop for Orphan {
    fn drop(&mut self) {
        self.0.take().and_then(Arc::into_inner).into_iter().for_each(wind_down_elsewhere);
    }
}

pub(super) fn close(tiers: Arc<Tiers>) {
    let observer = tiers.shared.observer();
    let is_heard = observer.is_some() || tracing::enabled!(tracing::Level::WARN);
    let leaks = if is_heard { snapshot::biggest_holders(&tiers) } else { Vec::new() };
    for Share { name, live_blocks, live_bytes, .. } in &leaks {
        let residency = tiers.shared.residency;
        tracing::warn!(%residency, holder = name, live_blocks, live_bytes, "live at the pool's end");
    }
    // No block can be made any more, so each cache's count of handles only falls from here.
    for cache in tiers.caches.iter() {
        cache.close(|| Box::new(Orphan(Some(tiers.clone()))));
    }
    tiers.is_closing.store(true, Ordering::Relaxed);
    _ = trim::to(&tiers, 0);
    observer.inspect(|observer| observer.on_close(&leaks));
    match Arc::into_inner(tiers) {
        Some(tiers) if tiers.heap.reserved() == 0 => tiers.heap.backing().close(),
        Some(tiers) => wind_down_elsewhere(tiers),
        None => {}
    }
}

fn wind_down_elsewhere(tiers: Tiers) {
    // The other thread could fence this one's streams only from outside.
    let timelines = tiers.caches.iter().filter_map(Cache::home).map(|home| home.timeline.clone());
    timelines.filter(|timeline| !timeline.eager).for_each(|timeline| _ = timeline.stamp_fenced());
    // Pageable memory needs no driver, and loom knows no threads but its own.
    let here = tiers.shared.driver.is_none() || cfg!(loom);
    // If the thread cannot start, or the process exits first, the memory leaks. That is safe.
    let tiers = ManuallyDrop::new(tiers);
    if here {
        wind_down(tiers);
    } else {
        _ = std::thread::Builder::new().name("stratapool-close".into()).spawn(|| wind_down(tiers));
    }
}

fn wind_down(tiers: ManuallyDrop<Tiers>) {
    let mut backoff = Backoff::new(if cfg!(loom) { Duration::ZERO } else { Duration::MAX });
    while before_exit(|| trim::once(&tiers)) == Ok(Ok(true)) && backoff.pause() {}
    _ = before_exit(|| {
        let tiers = ManuallyDrop::into_inner(tiers);
        if tiers.heap.reserved() == 0 {
            tiers.heap.backing().close();
        } else {
            // Work may still touch what is left, and dropping its source could free it.
            std::mem::forget(tiers);
        }
    });
}
