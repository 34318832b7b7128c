//! Reserved addresses, and the pages behind them.

use std::collections::BTreeMap;

use super::aliases::Aliases;
use super::holes::Holes;
use super::plan::{self, PageSizes, Plan, Room, Wanted};
use super::region::{Area, region_index};
use super::supply::Supply;
use crate::backend::{Fence, Page};
use crate::error::Result;
use crate::policy::BASE_PAGE;
use crate::range::Extent;

/// Each address of each region is in a hole, a mapped page, an alias or a [`Mapping`].
#[derive(Default)]
pub(super) struct PageTable {
    regions: Vec<Extent>,
    holes: Holes,
    mapped: BTreeMap<Extent, Page>,
    aliases: Aliases,
    /// By how much the largest page so far could reach beyond a block.
    overhang: usize,
    /// Pages that are to be released once they have no alias. They count as stuck.
    doomed: Vec<(Page, usize)>,
}

/// A plan that is being carried out, a page at a time. Its addresses are no longer holes.
pub(super) struct Mapping<'a> {
    plan: &'a Plan,
    /// The new page of each step so far, or `None` if one moves there.
    made: Vec<Option<Page>>,
    /// The pages that are mapped at their new addresses.
    done: Vec<(u64, Extent)>,
}

impl PageTable {
    pub(super) fn has_addresses(&self) -> bool {
        !self.regions.is_empty()
    }

    /// Makes sure that some hole can take a block of `len` bytes, whichever pages move there.
    pub(super) fn ensure_addresses(
        &mut self,
        supply: &Supply,
        len: usize,
        area: Area,
    ) -> Result<()> {
        let needed = len.next_multiple_of(BASE_PAGE) + self.overhang;
        if self.holes.best_fit(area, needed).is_some() {
            return Ok(());
        }
        let in_area = self.regions.iter().filter(|&&region| Area::of(region) == area);
        let so_far: usize = in_area.map(|region| region.len).sum();
        let generous = supply.source.address_budget().max(so_far).max(needed.saturating_mul(2));
        let mut len = generous.next_multiple_of(BASE_PAGE);
        let start = loop {
            match supply.source.reserve_addresses(len, supply.step()) {
                Ok(start) => break start,
                Err(error) if len == needed || !error.is_refusal() => return Err(error),
                Err(_) => len = (len / 8).next_multiple_of(BASE_PAGE).max(needed),
            }
        };
        let region = Extent { start, len, region: area.region(self.regions.len(), false) };
        self.regions.push(region);
        self.holes.insert(region);
        Ok(())
    }

    /// Finds a place among `idle` memory and the holes, and moves `movable` pages there if the room
    /// demands it. It makes no driver call.
    pub(super) fn plan(
        &self,
        idle: &[Extent],
        movable: &[Extent],
        wanted: Wanted,
        room: Room,
        sizes: PageSizes,
    ) -> Option<Plan> {
        let among_holes_of = |min_len: usize| {
            let beside = idle.iter().flat_map(|&extent| self.holes.beside(extent));
            let alone = self.holes.best_fit(wanted.area, wanted.len.max(min_len));
            let holes = beside.filter(|hole| hole.len >= min_len).chain(alone);
            let place = plan::place(idle, holes, wanted)?;
            let runs = plan::donor_runs(movable.to_vec(), place.block);
            let donors = runs.into_iter().flat_map(|run| self.pages_in(run).rev()).collect();
            plan::back(place, donors, room, sizes)
        };
        // The pages that could move may all be larger than the holes of the best place.
        let best = among_holes_of(0);
        if movable.is_empty() || best.as_ref().is_some_and(|it| it.new_bytes() <= room.wished) {
            return best;
        }
        let roomy = among_holes_of(wanted.len.next_multiple_of(BASE_PAGE) + self.overhang);
        best.into_iter().chain(roomy).min_by_key(Plan::new_bytes)
    }

    /// The pages that lie wholly in `run`.
    pub(super) fn pages_in(&self, run: Extent) -> impl DoubleEndedIterator<Item = Extent> {
        let [from, to] = [run.start, run.end()].map(|start| Extent { start, len: 0, region: 0 });
        self.mapped.range(from..to).map(|(&page, _)| page).filter(move |p| p.end() <= run.end())
    }

    pub(super) fn begin<'a>(&mut self, plan: &'a Plan) -> Mapping<'a> {
        plan.pages.iter().for_each(|&(target, _)| self.holes.fill(target));
        Mapping { plan, made: Vec::new(), done: Vec::new() }
    }

    pub(super) fn map_next(&self, supply: &Supply, mapping: &mut Mapping) -> Result<()> {
        let (target, donor) = mapping.plan.pages[mapping.made.len()];
        mapping.made.push(donor.is_none().then(|| supply.create_page(target.len)).transpose()?);
        let page = match donor {
            Some(donor) => &self.mapped[&donor],
            None => mapping.made.last().and_then(Option::as_ref).expect("just made"),
        };
        supply.source.map(target.start, target.len, page)?;
        mapping.done.push((page.0, target));
        Ok(())
    }

    /// Work on the pages that have moved ends with `fences`.
    pub(super) fn commit(&mut self, supply: &Supply, mapping: Mapping, fences: Vec<Fence>) {
        let mut old = Vec::new();
        for (&(target, donor), made) in mapping.plan.pages.iter().zip(mapping.made) {
            let page = made.or_else(|| self.mapped.remove(&donor?)).expect("made, or moved");
            if let Some(donor) = donor {
                old.push((page.0, donor));
                supply.on_moved_from(donor);
            }
            supply.on_joined(target);
            self.overhang = self.overhang.max(target.len - BASE_PAGE);
            self.mapped.insert(target, page);
        }
        tracing::debug!(pages = mapping.done.len(), moved = old.len(), "the heap mapped pages");
        self.aliases.add(old, fences);
        self.sweep(supply);
    }

    /// Leaves every mapping as it was before. Returns how many bytes of new pages it had got.
    pub(super) fn undo(&mut self, supply: &Supply, Mapping { plan, made, done }: Mapping) -> usize {
        plan.pages[done.len()..].iter().for_each(|&(target, _)| self.holes.insert(target));
        self.aliases.add(done, Vec::new());
        self.sweep(supply);
        let made = made.into_iter().zip(&plan.pages);
        let made = made.filter_map(|(page, (target, _))| Some((page?, target.len)));
        let mut bytes = 0;
        for (page, len) in made {
            self.release_or_warn(supply, page, len);
            bytes += len;
        }
        bytes
    }

    /// Unmaps an idle page. After a failure it is still good memory.
    pub(super) fn unmap(&mut self, supply: &Supply, page: Extent) -> Result<Page> {
        supply.source.unmap(page.start, page.len)?;
        supply.on_left(page);
        self.holes.insert(page);
        Ok(self.mapped.remove(&page).expect("free memory is mapped"))
    }

    pub(super) fn release(&mut self, supply: &Supply, page: Page, len: usize) -> Result<()> {
        if !self.aliases.holds(&page) {
            return supply.release_page(page, len);
        }
        self.doomed.push((page, len));
        supply.on_stuck(len);
        Ok(())
    }

    fn release_or_warn(&mut self, supply: &Supply, page: Page, len: usize) {
        if let Err(error) = self.release(supply, page, len) {
            tracing::warn!(%error, "the driver would not take a page back");
        }
    }

    /// Unmaps the aliases that no work needs any more, and releases the pages that only they kept.
    pub(super) fn sweep(&mut self, supply: &Supply) {
        self.aliases.sweep(&*supply.source).into_iter().for_each(|hole| self.holes.insert(hole));
        // One that still has an alias is doomed again.
        for (page, len) in std::mem::take(&mut self.doomed) {
            supply.on_unstuck(len);
            self.release_or_warn(supply, page, len);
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
            for hole in std::mem::take(&mut self.holes).iter() {
                if hole == self.regions[region_index(hole)] {
                    _ = supply.source.free_addresses(hole.start, hole.len);
                }
            }
        }
    }

    pub(super) fn mapped(&self) -> impl Iterator<Item = Extent> {
        self.mapped.keys().copied()
    }

    /// Panics unless each page has just one state. Returns those that are mapped.
    pub(super) fn validate(&self) -> impl Iterator<Item = Extent> {
        let mapped = self.mapped.keys().copied();
        let pages = self.holes.iter().chain(mapped.clone()).chain(self.aliases.addresses());
        assert_eq!(plan::coalesce(pages.collect()), plan::coalesce(self.regions.clone()));
        mapped
    }
}
