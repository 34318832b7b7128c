//! Blocks that grow and shrink where they are.
//!
//! Each has a range of addresses to itself, and holds whole pages of it from the start. It is a block of its
//! stream's cache like any other. To grow is a [`Miss`] for the addresses at its end, and to shrink frees
//! its tail.
#![forbid(unsafe_code)]

use std::ops::Range;

use bytesize::ByteSize;

use super::block::{Growth, RawBlock};
use super::miss::Miss;
use super::tiers::Tiers;
use crate::cache::{BlockInfo, BlockSpec};
use crate::error::{Error, Result};
use crate::heap::Zone;
use crate::order::CLEAN;
use crate::policy::BASE_PAGE;
use crate::range::GRAIN;

const IN_A_CAPTURE: &str = "a growable buffer cannot be made or resized in a capture";

/// Lets a new, empty block grow to the size that `info` has.
pub(super) fn allow(tiers: &Tiers, block: &mut RawBlock, info: BlockInfo) -> Result<()> {
    if block.home().is_some_and(|home| home.graph.is_some()) {
        return Err(Error::Unsupported(IN_A_CAPTURE));
    }
    let (partition, mut backing) = (block.partition(), tiers.heap.backing());
    backing
        .paging()
        .map_err(|_| Error::Unsupported("a growable buffer needs a heap of pages, not segments"))?;
    let claim = backing.claim(info.requested, partition)?;
    block.allow(Growth { claim, info });
    Ok(())
}

/// Makes the block `len` bytes long. `fill` queues the first write of its new bytes on its home stream, which
/// orders every later use after their last owner. After a failure the block is as long as it was.
pub(super) fn resize(
    tiers: &Tiers,
    block: &mut RawBlock,
    len: usize,
    fill: impl FnOnce(&RawBlock, Range<usize>) -> Result<()>,
) -> Result<()> {
    let (Some(&Growth { info, .. }), Some(home)) = (block.growth(), block.home()) else {
        return Err(Error::Unsupported("only a growable buffer can be resized"));
    };
    if len > info.requested {
        let [len, most] =
            [len, info.requested].map(|it| format!("{} ({it} B)", ByteSize(it as u64)));
        return Err(Error::Config(
            format!("a buffer whose maximum is {most} cannot grow to {len}").into(),
        ));
    }
    let (_awake, stream) = (home.stay_awake()?, &home.stream);
    if stream.driver.identify(stream.handle().stream())? != stream.raw {
        return Err(Error::Unsupported(
            "only its own thread can resize a buffer of a per-thread stream",
        ));
    }
    stream.driver.check_running(stream.raw, IN_A_CAPTURE)?;
    stream.on_named();

    let spec = |requested, len| {
        let info = BlockInfo { requested, ..info };
        BlockSpec { len, align: GRAIN, zone: Zone::Growable, may_wait: true, info }
    };
    let (before, start) = (block.len(), block.address());
    let (held, needed) = (block.end() - start, len.next_multiple_of(BASE_PAGE));
    // Pages that a graph may touch stay, as padding.
    if len <= before && needed < held && block.uses().bring_home(stream.raw) {
        let stamp = home.timeline.stamp_fenced();
        block.recut(None, &spec(len, needed), stamp);
    } else {
        let extend =
            || Miss::new(tiers, block.cache(), spec(0, needed - held)).serve_at(start + held);
        let piece = (needed > held).then(extend).transpose();
        let piece = piece.map_err(|error| error.for_request_of(len - before))?;
        let held = held.max(needed);
        block.recut(piece, &spec(len, held), CLEAN);
        if len > before {
            fill(block, start + before..start + len)
                .inspect_err(|_| block.recut(None, &spec(before, held), CLEAN))?;
        }
    }
    if len < before {
        tiers.shared.queue.on_free();
    }
    match tiers.shared.observer() {
        Some(_) if before == 0 && len > 0 => block.announce(0),
        Some(observer) if len != before => observer.on_changed(block.snapshot()),
        _ => {}
    }
    Ok(())
}
