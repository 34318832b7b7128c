//! Work that the pool queues itself, with one fence for all the blocks that it uses.
#![forbid(unsafe_code)]

use crate::backend::{Driver, RawStream};
use crate::error::Result;
use crate::order::{
    Awake, Destination, Intent, Part, SlotNumber, Timeline, Tracking, UnderWay, Use, Uses,
};
use crate::store::RawBlock;

/// A block whose stream has been made to wait for its conflicting uses.
struct Prepared<'a> {
    block: &'a RawBlock,
    uses: &'a Uses,
    next: Use<'a>,
    replaced: Option<SlotNumber>,
    _awake: Option<Awake>,
    _under_way: Option<UnderWay<'a>>,
}

/// Queues `work` after the conflicting uses of `blocks`, and notes it as a use of each.
pub(crate) fn queue_fenced<const N: usize>(
    driver: &dyn Driver,
    stream: RawStream,
    blocks: [Option<(&RawBlock, Intent, Part)>; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut tracked = [const { None }; N];
    for (place, (block, intent, part)) in tracked.iter_mut().zip(blocks.into_iter().flatten()) {
        let next = Use { stream, intent, part, tracking: Tracking::Promised };
        let _awake = block.stay_awake(intent)?;
        let Some(uses) = block.tracked_uses()? else { continue };
        let may_have_alias =
            block.home().is_some() && matches!(intent, Intent::Read | Intent::Write);
        let _under_way = may_have_alias.then(|| uses.claim(part, intent)).transpose()?;
        *place = Some(Prepared { block, uses, next, replaced: None, _awake, _under_way });
    }
    if tracked.iter().all(Option::is_none) {
        return work();
    }
    let destination = Destination::of(driver, stream)?.ok_or(Destination::BLOCKED)?;
    for Prepared { block, uses, next, replaced, .. } in tracked.iter_mut().flatten() {
        *replaced = uses.prepare(block.home(), next, &destination)?;
    }
    let capture = destination.capture();
    let fence = driver.event(stream.context, capture.is_some())?;

    let unfenced = tracked.each_ref().map(|each| each.as_ref().map(|each| each.block.unfenced()));
    let outcome = work();
    let homes = tracked.iter().flatten().filter_map(|each| each.block.home());
    let homes = homes.map(|home| &*home.timeline);
    let recorded = Timeline::record_milestone(homes.filter(|_| capture.is_none()), stream, &fence);
    let milestone = (destination.confirm(driver, stream).inspect_err(|_| fence.discard()))
        .and(recorded)
        .inspect_err(|_| tracked.iter().flatten().for_each(|it| it.uses.on_fence_failed(&it.next)))
        .or_else(|error| outcome.clone().and(Err(error)))?;
    for Prepared { block, uses, next, replaced, .. } in tracked.iter().flatten() {
        uses.finish(block.home(), next, capture, *replaced, milestone.clone());
    }
    unfenced.into_iter().flatten().for_each(|block| block.resolve());
    outcome
}
