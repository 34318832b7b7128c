//! Reserved addresses, and the pages behind them.

use std::collections::BTreeMap;

use super::aliases::Aliases;
use super::plan::{self, Plan};
use super::region::{Zone, region_id, region_index};
use super::supply::Supply;
use crate::backend::{Fence, Page};
use crate::error::Result;
use crate::range::{Extent, Ranges};

/// Each page of each region is a hole, mapped or an alias.
#[derive(Default)]
pub(super) struct PageTable {
    regions: Vec<Extent>,
    holes: Ranges<()>,
    mapped: BTreeMap<Extent, Page>,
    aliases: Aliases,
    /// Pages made for the request in hand, and not mapped yet.
    spare: Vec<Page>,
    /// Pages that are to be released once they have no alias. They count as stuck.
    doomed: Vec<Page>,
}

impl PageTable {
    pub(super) fn holes(&self) -> impl Iterator<Item = Extent> {
        self.holes.free_ranges(0).map(|(hole, _)| hole)
    }

    pub(super) fn spare_pages(&self) -> usize {
        self.spare.len()
    }

    /// Makes sure that some hole can take a block of `len` bytes.
    pub(super) fn ensure_addresses(
        &mut self,
        supply: &Supply,
        len: usize,
        zone: Zone,
    ) -> Result<()> {
        let Supply { source, page, .. } = supply;
        let needed = len.next_multiple_of(*page);
        let serves = |(hole, _): (Extent, u64)| hole.len >= needed && Zone::of(hole) == zone;
        if self.holes.free_ranges(needed).any(serves) {
            return Ok(());
        }
        let so_far: usize = self.regions.iter().map(|region| region.len).sum();
        let generous = source.address_budget().max(so_far).max(needed.saturating_mul(2));
        let mut len = generous.next_multiple_of(*page);
        let start = loop {
            match source.reserve_addresses(len, *page) {
                Ok(start) => break start,
                Err(error) if len == needed || !error.is_refusal() => return Err(error),
                Err(_) => len = (len / 8).next_multiple_of(*page).max(needed),
            }
        };
        let region = Extent { start, len, region: region_id(self.regions.len(), zone, false) };
        self.regions.push(region);
        self.holes.insert(region, 0);
        Ok(())
    }

    /// Backs the plan's block, or changes no mapping. Work on the donors ends with `fences`.
    pub(super) fn carry_out(
        &mut self,
        supply: &Supply,
        plan: &Plan,
        fences: Vec<Fence>,
    ) -> Result<()> {
        let Supply { source, page, .. } = supply;
        let targets: Vec<Extent> = plan.missing.iter().flat_map(|&run| pages(run, *page)).collect();
        let donors: Vec<Extent> = plan.donors.iter().flat_map(|&run| pages(run, *page)).collect();
        let new_pages = targets.len() - donors.len();
        while self.spare.len() < new_pages {
            self.spare.push(supply.create_page()?);
        }

        let handles = donors.iter().map(|donor| &self.mapped[donor]).chain(self.spare.iter().rev());
        let mut done = Vec::new();
        let map = |(&target, handle): (&Extent, &Page)| {
            source.map(target.start, *page, handle).map(|()| done.push((handle.0, target)))
        };
        let outcome = (targets.iter().zip(handles).try_for_each(map))
            .and_then(|()| plan.missing.iter().try_for_each(|run| source.open(run.start, run.len)));
        if outcome.is_err() {
            self.fill_holes(&targets[..done.len()]);
            self.aliases.add(done, Vec::new());
            self.sweep(supply);
            return outcome;
        }

        self.fill_holes(&plan.missing);
        let old = donors.iter().map(|donor| (self.mapped[donor].0, *donor));
        self.aliases.add(old.collect(), fences);
        for (index, target) in targets.into_iter().enumerate() {
            let handle = match donors.get(index) {
                Some(donor) => self.mapped.remove(donor),
                None => self.spare.pop(),
            };
            self.mapped.insert(target, handle.expect("a page for each target"));
        }
        if !donors.is_empty() {
            supply.on_pages_moved(donors.len());
            self.sweep(supply);
        }
        tracing::debug!(new_pages, moved_pages = donors.len(), "the heap mapped pages");
        Ok(())
    }

    /// Returns a run of whole pages to the driver. What that would not unmap is still good memory, and
    /// goes to `keep`.
    pub(super) fn release(
        &mut self,
        supply: &Supply,
        run: Extent,
        keep: impl FnOnce(Extent),
    ) -> Result<()> {
        let mut outcome = Ok(());
        for page in pages(run, supply.page) {
            if let Err(error) = supply.source.unmap(page.start, page.len) {
                keep(Extent { len: run.end() - page.start, ..page });
                return Err(error);
            }
            self.holes.insert(page, 0);
            let handle = self.mapped.remove(&page).expect("free memory is mapped");
            outcome = outcome.and(self.release_page(supply, handle));
        }
        outcome
    }

    fn release_page(&mut self, supply: &Supply, handle: Page) -> Result<()> {
        if !self.aliases.holds(&handle) {
            return supply.release_page(handle);
        }
        self.doomed.push(handle);
        supply.on_page_stuck();
        Ok(())
    }

    fn release_or_warn(&mut self, supply: &Supply, handle: Page) {
        if let Err(error) = self.release_page(supply, handle) {
            tracing::warn!(%error, "the driver would not take a page back");
        }
    }

    pub(super) fn release_spares(&mut self, supply: &Supply) {
        while let Some(handle) = self.spare.pop() {
            self.release_or_warn(supply, handle);
        }
    }

    /// Unmaps the aliases that no work needs any more, and releases the pages that only they kept.
    pub(super) fn sweep(&mut self, supply: &Supply) {
        self.aliases.sweep(&*supply.source).into_iter().for_each(|hole| self.holes.insert(hole, 0));
        // One that still has an alias is doomed again.
        for handle in std::mem::take(&mut self.doomed) {
            supply.on_page_unstuck();
            self.release_or_warn(supply, handle);
        }
    }

    /// Repeats the grants of access, for a new peer.
    pub(super) fn reopen(&self, supply: &Supply) -> Result<()> {
        self.mapped.keys().try_for_each(|page| supply.source.open(page.start, page.len))
    }

    /// Gives the address space back, if nothing is mapped in it.
    pub(super) fn close(&mut self, supply: &Supply) {
        self.sweep(supply);
        if self.mapped.is_empty() && self.aliases.is_empty() {
            for (hole, _) in self.holes.drain(0, |_| true) {
                if hole == self.regions[region_index(hole)] {
                    _ = supply.source.free_addresses(hole.start, hole.len);
                }
            }
        }
    }

    fn fill_holes(&mut self, filled: &[Extent]) {
        for (hole, _) in self.holes.drain(0, |_| true) {
            plan::subtract(hole, filled).into_iter().for_each(|rest| self.holes.insert(rest, 0));
        }
    }

    /// Panics unless each page has just one state. Returns those that are mapped.
    pub(super) fn validate(&self) -> impl Iterator<Item = Extent> {
        let pages = self.holes().chain(self.mapped.keys().copied()).chain(self.aliases.addresses());
        assert_eq!(plan::coalesce(pages.collect()), plan::coalesce(self.regions.clone()));
        self.mapped.keys().copied()
    }
}

fn pages(run: Extent, page: usize) -> impl Iterator<Item = Extent> {
    (run.start..run.end()).step_by(page).map(move |start| Extent { start, len: page, ..run })
}
