//! Resizing a growable block, whose new bytes are zeros.

use super::fenced::queue_fenced;
use super::staging::Staging;
use crate::error::{Error, Result};
use crate::order::Intent;
use crate::store::RawBlock;

/// The block has no other handle.
pub(crate) fn resize(block: &mut RawBlock, len: usize) -> Result<()> {
    let pool = Staging::owner_of(block.shared());
    let pool = pool
        .ok_or(Error::Unsupported("a buffer cannot be resized once its pool has been dropped"))?;
    pool.device().resize(block, len, |block, new| {
        let stream = &block.home().expect("device memory has a home stream").stream;
        // SAFETY: the bytes are the block's, and the pool keeps them until the work has run.
        let zero = || unsafe { stream.driver.zero(stream.raw, new.start, new.len()) };
        let part = block.part(new.start, new.len());
        queue_fenced(&*stream.driver, stream.raw, [Some((block, Intent::Write, part))], zero)
    })
}
