//! Work that the pool queues itself, with one fence for all the blocks that it uses.
#![forbid(unsafe_code)]

use super::Lease;
use crate::backend::{Driver, RawStream};
use crate::error::Result;
use crate::order::{Destination, Intent, Proof, Timeline, Use};

/// Queues `work` after the conflicting uses of `blocks`, and notes it as a use of each.
pub(crate) fn queue_fenced<const N: usize>(
    driver: &dyn Driver,
    stream: RawStream,
    blocks: [Option<(&Lease, Intent)>; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut tracked = [None; N];
    for (place, block) in tracked.iter_mut().zip(blocks) {
        let Some((block, intent)) = block else { continue };
        let next = Use { stream, intent, proof: Proof::Promised };
        *place = block.tracked_uses()?.map(|uses| (block, uses, next));
    }
    let each = || tracked.iter().flatten();
    let Some((.., first)) = each().next() else { return work() };
    let Some(destination) = Destination::of(driver, first)? else { return work() };

    let mut noted_before = [0; N];
    for (noted, (block, uses, next)) in noted_before.iter_mut().zip(each()) {
        *noted = uses.prepare(block.home(), next, &destination)?;
    }
    let capture = destination.capture();
    let fence = driver.event(stream.context, capture.is_some())?;
    let unfenced = tracked.map(|block| block.map(|(block, ..)| block.unfenced()));
    let outcome = work();
    let homes = each().filter_map(|(block, ..)| block.home()).filter(|_| capture.is_none());
    let milestone = Timeline::record_milestone(homes, stream, fence)
        .or_else(|error| outcome.clone().and(Err(error)))?;
    for (noted, (block, uses, next)) in noted_before.into_iter().zip(each()) {
        uses.finish(block.home(), next, capture, noted, milestone.clone());
    }
    unfenced.into_iter().flatten().for_each(|block| block.resolve());
    outcome
}
