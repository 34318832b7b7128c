//! Tags: one copy of each for the life of the process, so that a block names its own with a pointer.
#![forbid(unsafe_code)]

use crate::list::GrowingList;

const LISTS: usize = 1 << 10;

static TAGS: [GrowingList<Box<str>>; LISTS] = [const { GrowingList::new() }; LISTS];

/// It takes no lock and allocates nothing, once the process has seen the text.
#[inline]
pub(crate) fn intern(tag: &str) -> &'static str {
    let hash =
        tag.bytes().fold(0_usize, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let list = &TAGS[hash % LISTS];
    match list.iter().find(|known| ***known == *tag) {
        Some(known) => known,
        None => list.find_or_add(|known| **known == *tag, || tag.into()),
    }
}
