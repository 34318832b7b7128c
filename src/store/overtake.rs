//! Taking pending blocks before their work has run, by making a stream wait for that work on the GPU.
#![forbid(unsafe_code)]

use super::tiers::Tiers;
use crate::backend::StreamKind;
use crate::cache::{Cache, IdleRange, PendingBlock};
use crate::error::Result;
use crate::heap::Backing;
use crate::order::{Cover, Home, Need, Wait};

/// Makes up to `count` pending blocks free ranges of the asking cache, its own first. Those of another
/// partition become free ranges where they are, from where their pages can move. Returns whether there were any.
pub(super) fn pending(tiers: &Tiers, _: &Backing, asking: &Cache, count: usize) -> Result<bool> {
    let Some(home) = asking.home().filter(|home| home.graph.is_none()) else { return Ok(false) };
    if !home.stream.driver.is_running(home.stream.raw)? {
        return Ok(false);
    }
    let partition = asking.lock().key().partition;
    let others = tiers.caches.iter().filter(|cache| !cache.is(asking));
    for cache in [asking].into_iter().chain(others) {
        let Some(lender) = cache.home().filter(|it| !it.is_held_by_graph()) else { continue };
        // Another thread's stream gets no new fence here.
        let is_elsewhere = !home.follows(&lender) && lender.stream.is_used_elsewhere();
        let up_to = if is_elsewhere { lender.timeline.fenced() } else { u64::MAX };
        let mut state = cache.lock();
        let is_neighbour = state.key().partition == partition;
        let (taker, home) = if is_neighbour { (asking, &home) } else { (cache, &lender) };
        if !state.still_has(Some(&lender))
            || !is_neighbour && (is_elsewhere || !can_be_held_back(&lender))
        {
            continue;
        }
        let blocks = state.withhold_fenced(count, up_to);
        drop(state);
        let mut taken = Vec::new();
        for block in blocks {
            match wait_for(home, &lender, &block) {
                Ok(true) => taken.push(cache.lock().give_away(block)),
                Ok(false) | Err(_) => cache.release(block),
            }
        }
        if let Some(longest) = taken.iter().map(|(range, _)| range.extent.len).max() {
            let stamp = home.timeline.stamp_free(longest);
            taken
                .iter()
                .for_each(|(range, _)| taker.lock().put_back(IdleRange { stamp, ..*range }));
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether this thread can make a stream wait that the caller did not name.
fn can_be_held_back(home: &Home) -> bool {
    let is_held = matches!(home.stream.kind, StreamKind::Kept | StreamKind::PerThread);
    let is_reachable = is_held && !home.stream.is_another_threads();
    is_reachable && home.graph.is_none() && !home.is_asleep()
}

/// Returns false if some of the block's work cannot be fenced.
fn wait_for(home: &Home, lender: &Home, block: &PendingBlock) -> Result<bool> {
    if !home.stream.driver.is_running(home.stream.raw)? {
        return Ok(false);
    }
    if !home.follows(lender) {
        match lender.timeline.cover(block.stamp, Need::Pressure)? {
            Cover::Nothing => {}
            Cover::Fence(fence) => fence.hold_back(home.stream.raw)?,
            Cover::Unreachable => return Ok(false),
        }
    }
    for wait in &block.waits {
        let Wait::Fence(_, milestone) = wait else { return Ok(false) };
        milestone.hold_back(home.stream.raw)?;
    }
    Ok(true)
}
