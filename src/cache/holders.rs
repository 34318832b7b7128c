//! A cache's live blocks by tag and worker, so that an error need not look at each.

use std::collections::BTreeMap;

/// The place of a holder in its cache's table, from 1. A block with no tag and no worker has 0.
pub(super) type HolderId = u32;

#[derive(Clone, Copy, Default)]
pub(crate) struct Holder {
    pub tag: Option<&'static str>,
    /// The number of the worker's name, or 0.
    pub worker: u32,
    pub blocks: usize,
    /// As requested. A chunk of CPU scratch counts whole.
    pub bytes: usize,
    requested: usize,
}

#[derive(Default)]
pub(super) struct Holders {
    rows: Vec<Holder>,
    /// By the tag's address and length, and the worker.
    ids: BTreeMap<(usize, usize, u32), HolderId>,
}

impl Holders {
    #[inline(always)]
    pub(super) fn id_of(&mut self, tag: Option<&'static str>, worker: u32) -> HolderId {
        if tag.is_none() && worker == 0 { 0 } else { self.look_up(tag, worker) }
    }

    #[inline(never)]
    fn look_up(&mut self, tag: Option<&'static str>, worker: u32) -> HolderId {
        let (address, len) = tag.map_or((0, 0), |tag| (tag.as_ptr().addr(), tag.len()));
        *self.ids.entry((address, len, worker)).or_insert_with(|| {
            self.rows.push(Holder { tag, worker, ..Holder::default() });
            self.rows.len() as HolderId
        })
    }

    #[inline(always)]
    fn row(&mut self, id: HolderId) -> Option<&mut Holder> {
        self.rows.get_mut(id.checked_sub(1)? as usize)
    }

    #[inline(always)]
    pub(super) fn on_allocate(&mut self, id: HolderId, requested: usize, len: usize) {
        if let Some(row) = self.row(id) {
            row.blocks += 1;
            row.bytes += if requested > 0 { requested } else { len };
            row.requested += requested;
        }
    }

    #[inline(always)]
    pub(super) fn on_free(&mut self, id: HolderId, requested: usize, len: usize) {
        if let Some(row) = self.row(id) {
            row.blocks -= 1;
            row.bytes -= if requested > 0 { requested } else { len };
            row.requested -= requested;
        }
    }

    pub(super) fn get(&self, id: HolderId) -> Holder {
        id.checked_sub(1).map_or_else(Holder::default, |place| self.rows[place as usize])
    }

    /// Those that have live blocks, out of `blocks` with `requested` bytes in all.
    pub(super) fn all(&self, blocks: usize, requested: usize) -> Vec<Holder> {
        let mut rest = Holder { blocks, bytes: requested, ..Holder::default() };
        for row in &self.rows {
            rest.blocks -= row.blocks;
            rest.bytes -= row.requested;
        }
        self.rows.iter().copied().chain([rest]).filter(|row| row.blocks > 0).collect()
    }
}
