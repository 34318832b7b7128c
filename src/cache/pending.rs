//! Freed blocks that work on other streams, or a graph, can still touch.

use std::collections::BTreeMap;

use super::blocks::BlockId;
use crate::order::{Milestone, Wait};
use crate::policy::POLL_EVERY;
use crate::range::Extent;

/// How many blocks one query may answer for. A fence that has not passed costs a query too.
const SCOUTED: usize = 32;

/// A queue, and a place in it.
pub(super) type Ticket = (u64, u64);

/// A block that its owner has let go of, and what can still touch it.
pub(crate) struct FreedBlock {
    pub id: BlockId,
    /// Covers the work on its home stream.
    pub stamp: u64,
    /// Cover all other work.
    pub waits: Vec<Wait>,
}

/// The same, once its cache has ended its life.
pub(crate) struct PendingBlock {
    pub(super) id: BlockId,
    pub extent: Extent,
    pub stamp: u64,
    pub waits: Vec<Wait>,
}

impl FreedBlock {
    pub(super) fn at(self, extent: Extent) -> PendingBlock {
        PendingBlock { id: self.id, extent, stamp: self.stamp, waits: self.waits }
    }
}

/// A block queues for the first thing that it waits for. So a stuck stream holds back only its own
/// blocks, and costs one query however many they are.
#[derive(Default)]
pub(super) struct Pending {
    blocks: BTreeMap<Ticket, PendingBlock>,
    issued: u64,
    /// What that was at the last poll.
    polled: u64,
    bytes: usize,
    quarantined_bytes: usize,
}

impl Pending {
    pub(super) fn bytes(&self) -> usize {
        self.bytes + self.quarantined_bytes
    }

    pub(super) fn quarantined_bytes(&self) -> usize {
        self.quarantined_bytes
    }

    /// Whether so many blocks have come since the last yes that a free should poll them.
    pub(super) fn is_poll_due(&mut self) -> bool {
        let is_due =
            self.blocks.len() >= POLL_EVERY && self.issued - self.polled >= POLL_EVERY as u64;
        self.polled = if is_due { self.issued } else { self.polled };
        is_due
    }

    /// Takes the oldest blocks that a stream could be made to wait for, as far as stamp `up_to`.
    pub(super) fn take_fenced(&mut self, count: usize, up_to: u64) -> Vec<PendingBlock> {
        let is_fenced = |block: &PendingBlock| {
            block.stamp <= up_to && block.waits.iter().all(|wait| matches!(wait, Wait::Fence(..)))
        };
        let fenced = self.blocks.iter().filter(|(_, block)| is_fenced(block));
        let mut tickets: Vec<Ticket> = fenced.map(|(&ticket, _)| ticket).collect();
        tickets.sort_unstable_by_key(|&(_, place)| place);
        tickets.into_iter().take(count).filter_map(|ticket| self.take(ticket)).collect()
    }

    /// Returns the waits of a block that goes into quarantine, to be dropped outside the cache's lock.
    pub(super) fn push(&mut self, block: PendingBlock) -> Vec<Wait> {
        if Wait::any_is_endless(&block.waits) {
            // Its id is dropped, so its range stays allocated for good.
            self.quarantined_bytes += block.extent.len;
            return block.waits;
        }
        self.issued += 1;
        self.bytes += block.extent.len;
        self.blocks.insert((block.waits[0].queue(), self.issued), block);
        Vec::new()
    }

    /// The first block from `ticket` on, and a copy of its waits to poll outside the cache's lock.
    pub(super) fn peek(&self, ticket: Ticket) -> Option<(Ticket, Vec<Wait>)> {
        self.blocks.range(ticket..).next().map(|(&ticket, block)| (ticket, block.waits.clone()))
    }

    /// What the next blocks in the queue of `ticket` wait for, as far as nothing is known of it.
    pub(super) fn milestones_after(&self, ticket: Ticket) -> Vec<Milestone> {
        let milestones = self.after(ticket).map_while(|(_, block)| match &block.waits[0] {
            Wait::Fence(_, milestone) if milestone.is_worth_scouting() => Some(milestone.clone()),
            _ => None,
        });
        milestones.collect()
    }

    /// Takes a block whose waits are over, and those behind it whose waits are known to be.
    pub(super) fn take_run(&mut self, ticket: Ticket) -> Vec<PendingBlock> {
        let is_over = |block: &PendingBlock| block.waits.iter().all(Wait::is_known_to_be_over);
        let run = self.after(ticket).map_while(|(&next, block)| is_over(block).then_some(next));
        let tickets: Vec<Ticket> = std::iter::once(ticket).chain(run).collect();
        let mut blocks = Vec::with_capacity(tickets.len());
        blocks.extend(tickets.into_iter().filter_map(|ticket| self.take(ticket)));
        blocks
    }

    fn after(&self, (queue, place): Ticket) -> impl Iterator<Item = (&Ticket, &PendingBlock)> {
        self.blocks.range((queue, place + 1)..=(queue, u64::MAX)).take(SCOUTED)
    }

    pub(super) fn take(&mut self, ticket: Ticket) -> Option<PendingBlock> {
        self.blocks.remove(&ticket).inspect(|block| self.bytes -= block.extent.len)
    }
}
