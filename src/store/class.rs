//! The size classes of small blocks: every multiple of the grain up to 4 KiB, and then eight to each
//! doubling, so that rounding adds less than an eighth.
#![forbid(unsafe_code)]

use crate::range::GRAIN;

/// Larger blocks are few, and hold most of the bytes. To round and keep them would cost more memory
/// than it saved time.
pub(super) const LARGEST: usize = 256 << 10;
pub(super) const CLASSES: usize = class_of(LARGEST).0 + 1;

/// The class of a size from 1 to [`LARGEST`], and the length of its blocks.
#[inline(always)]
pub(super) const fn class_of(size: usize) -> (usize, usize) {
    let last_grain = (size - 1) / GRAIN;
    let shift = (last_grain | 8).ilog2() as usize - 3;
    let steps = last_grain >> shift;
    (shift * 8 + steps, ((steps + 1) * GRAIN) << shift)
}

/// The length of the block for any valid size.
#[inline(always)]
pub(super) fn block_len(size: usize) -> usize {
    if (1..=LARGEST).contains(&size) {
        class_of(size).1
    } else {
        (size + (GRAIN - 1)) & !(GRAIN - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_by_one_and_waste_under_an_eighth() {
        let mut last = (0, GRAIN);
        for size in 1..=LARGEST {
            let (class, len) = class_of(size);
            assert_eq!(class, last.0 + usize::from(size > last.1));
            assert!(len >= size && len - size < GRAIN.max(size / 8 + 1) && len % GRAIN == 0);
            last = (class, len);
        }
        assert_eq!(
            (last, block_len(0), block_len(LARGEST + 1)),
            ((CLASSES - 1, LARGEST), 0, LARGEST + GRAIN)
        );
    }
}
