//! The size classes of small blocks: every multiple of the grain up to 4 KiB, and then eight to each
//! doubling, so that rounding adds less than an eighth.
#![forbid(unsafe_code)]

use crate::range::GRAIN;

/// Larger blocks are few, and hold most of the bytes. To round and keep them would cost more memory
/// than it saved time.
pub(super) const LARGEST: usize = 256 << 10;
pub(super) const CLASSES: usize = class_of(LARGEST).unwrap().0 + 1;

/// The class of a size, and the length of its blocks.
#[inline(always)]
pub(super) const fn class_of(size: usize) -> Option<(usize, usize)> {
    if size == 0 || size > LARGEST {
        return None;
    }
    let last_grain = (size - 1) / GRAIN;
    let shift = (last_grain | 8).ilog2() as usize - 3;
    let steps = last_grain >> shift;
    Some((shift * 8 + steps, ((steps + 1) * GRAIN) << shift))
}

/// The length of the block for any valid size.
#[inline(always)]
pub(super) fn block_len(size: usize) -> usize {
    class_of(size).map_or((size + (GRAIN - 1)) & !(GRAIN - 1), |(_, len)| len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_by_one_and_waste_under_an_eighth() {
        let mut last = (0, GRAIN);
        for size in 1..=LARGEST {
            let (class, len) = class_of(size).unwrap();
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
