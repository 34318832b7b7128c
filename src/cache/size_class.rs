//! The size classes of small blocks: every multiple of the grain up to 4 KiB, and then eight to each
//! doubling, so that rounding adds less than an eighth.

use crate::range::GRAIN;

/// Larger blocks are few, and hold most of the bytes. To round and keep them would cost more memory
/// than it saved time.
const LARGEST: usize = 256 << 10;
pub(super) const CLASSES: usize = 64;

/// The longest length in each class.
pub(super) const LENGTHS: [u32; CLASSES] = {
    let (mut lengths, mut class, mut len) = ([0; CLASSES], 0, 0_u32);
    while class < CLASSES {
        len += 1 << ((len / 8) | GRAIN as u32).ilog2();
        lengths[class] = len;
        class += 1;
    }
    lengths
};

/// The class of a size, by the number of its last grain. To look it up is faster than to work it out.
const BY_LAST_GRAIN: [u8; LARGEST / GRAIN] = {
    let (mut classes, mut grain, mut class) = ([0; LARGEST / GRAIN], 0, 0);
    while grain < classes.len() {
        class += (grain * GRAIN == LENGTHS[class as usize] as usize) as u8;
        classes[grain] = class;
        grain += 1;
    }
    classes
};

/// The class of a size, and the longest length in it.
#[inline(always)]
pub(super) fn class_of(size: usize) -> Option<(usize, usize)> {
    // The remainder only spares the callers a bounds check.
    let class = usize::from(*BY_LAST_GRAIN.get(size.wrapping_sub(1) / GRAIN)?) % CLASSES;
    Some((class, LENGTHS[class] as usize))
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
            (last, class_of(0), class_of(LARGEST + 1)),
            ((CLASSES - 1, LARGEST), None, None)
        );
    }
}
