//! Pass-through mode, in which each block is a driver allocation that its drop gives back.
#![forbid(unsafe_code)]

use crate::cache::{Cache, FreedBlock};
use crate::order::{Cover, Need, Wait};
use crate::store::FreedOn;

/// Waits for the work on a block, and says whether the driver may now be called to free it.
pub(super) fn await_work(cache: &Cache, block: &mut FreedBlock, on: FreedOn) -> bool {
    block.waits = block.waits.drain(..).filter_map(|wait| wait.poll(Need::Order)).collect();
    if !block.waits.iter().all(|wait| matches!(wait, Wait::Fence(_, fence) if fence.wait().is_ok()))
    {
        return false;
    }
    let Some(home) = cache.home().filter(|_| on == FreedOn::Home) else { return true };
    match home.timeline.cover(home.timeline.now(), Need::Order) {
        Ok(Cover::Fence(fence)) => fence.wait().is_ok(),
        Ok(Cover::Nothing) => true,
        Ok(Cover::Unreachable) | Err(_) => false,
    }
}
