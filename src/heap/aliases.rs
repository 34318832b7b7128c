//! Addresses that are still mapped, to pages that are counted elsewhere.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::backend::{Fence, Page, Source};
use crate::range::Extent;

/// One page's worth of addresses, and the number of the [`Page`] behind them.
pub(super) type Alias = (u64, Extent);

/// The old addresses of moved pages, and those of a mapping that was given up half-way.
#[derive(Default)]
pub(super) struct Aliases {
    mapped: BTreeSet<Alias>,
    /// Each stays mapped until the work that is queued on it has run.
    batches: Vec<(Vec<Alias>, Vec<Fence>)>,
}

impl Aliases {
    pub(super) fn add(&mut self, aliases: Vec<Alias>, fences: Vec<Fence>) {
        if !aliases.is_empty() {
            self.mapped.extend(&aliases);
            self.batches.push((aliases, fences));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.mapped.is_empty()
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = Extent> {
        self.mapped.iter().map(|&(_, addresses)| addresses)
    }

    /// Whether the driver would keep this page's memory, even if it were released.
    pub(super) fn holds(&self, page: &Page) -> bool {
        let lowest = (page.0, Extent { start: 0, len: 0, region: 0 });
        self.mapped.range(lowest..).next().is_some_and(|&(number, _)| number == page.0)
    }

    /// What must pass before these addresses can be mapped again.
    pub(super) fn fences_in(&self, addresses: Range<usize>) -> Vec<Fence> {
        let is_there = |(_, alias): &Alias| addresses.contains(&alias.start);
        let batches = self.batches.iter().filter(|(aliases, _)| aliases.iter().any(is_there));
        batches.flat_map(|(_, fences)| fences.clone()).collect()
    }

    /// Unmaps and returns the addresses that no work needs any more. One that fails is tried again
    /// the next time.
    pub(super) fn sweep(&mut self, source: &dyn Source) -> Vec<Extent> {
        let mut unmapped = Vec::new();
        self.batches.retain_mut(|(aliases, fences)| {
            fences.retain(|fence| fence.has_passed() != Ok(true));
            aliases.retain(|alias @ &(_, addresses)| {
                let is_gone =
                    fences.is_empty() && source.unmap(addresses.start, addresses.len).is_ok();
                if is_gone {
                    self.mapped.remove(alias);
                    unmapped.push(addresses);
                }
                !is_gone
            });
            !aliases.is_empty()
        });
        unmapped
    }
}
