//! Reserved addresses, and the pages behind them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use slab::Slab;

use super::aliases::{Alias, Aliases};
use super::holes::Holes;
use super::plan::{self, PageSizes, Plan, Room, Wanted};
use super::region::{Area, PartitionId, Zone, region_index};
use super::supply::Supply;
use crate::backend::{Fence, Page};
use crate::error::Result;
use crate::policy::{BASE_PAGE, HUGE_PAGE};
use crate::range::Extent;

/// Each address of each region is in a hole, a mapped page, a sleeping page, an alias or a [`Mapping`].
#[derive(Default)]
pub(super) struct PageTable {
    regions: Slab<Extent>,
    /// The regions of growable blocks. Each goes back once its block is gone and nothing is mapped in it.
    claims: Vec<(Extent, Weak<Claim>)>,
    holes: Holes,
    mapped: BTreeMap<Extent, Page>,
    /// The pages of partitions that are asleep. One that is still there counts as stuck.
    asleep: BTreeMap<Extent, Option<Page>>,
    aliases: Aliases,
    /// By how much the largest page so far could reach beyond a block.
    overhang: usize,
    /// Pages that are to be released once they have no alias. They count as stuck.
    doomed: Vec<(Page, usize)>,
}

/// The addresses of a growable block, which are its own for as long as it has this.
pub(crate) struct Claim {
    pub start: usize,
}

/// The queued work that can still touch the pages that a plan moves.
pub(crate) struct DonorsWork {
    /// It ends with these.
    pub fences: Vec<Fence>,
    pub touches_growable: bool,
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
        let in_area = self.regions.iter().filter(|&(_, &region)| Area::of(region) == area);
        let so_far: usize = in_area.map(|(_, region)| region.len).sum();
        let generous = supply.source.address_budget().max(so_far).max(needed.saturating_mul(2));
        let mut len = generous.next_multiple_of(BASE_PAGE);
        let start = loop {
            match supply.source.reserve_addresses(len, supply.step()) {
                Ok(start) => break start,
                Err(error) if len == needed || !error.is_refusal() => return Err(error),
                Err(_) => len = (len / 8).next_multiple_of(BASE_PAGE).max(needed),
            }
        };
        self.add_region(start, len, area);
        Ok(())
    }

    fn add_region(&mut self, start: usize, len: usize, area: Area) -> Extent {
        let region = Extent { start, len, region: area.region(self.regions.vacant_key(), false) };
        self.regions.insert(region);
        self.holes.insert(region);
        region
    }

    /// Reserves addresses for a block that may grow to `len` bytes, whichever pages move there.
    pub(super) fn claim(
        &mut self,
        supply: &Supply,
        len: usize,
        partition: PartitionId,
    ) -> Result<Arc<Claim>> {
        self.free_unclaimed(supply);
        let len = len.min(supply.source.capacity()).next_multiple_of(BASE_PAGE) + HUGE_PAGE;
        let start = supply.source.reserve_addresses(len, supply.step())?;
        let claim = Arc::new(Claim { start });
        let region = self.add_region(start, len, Area { partition, zone: Zone::Growable });
        self.claims.push((region, Arc::downgrade(&claim)));
        Ok(claim)
    }

    pub(super) fn free_unclaimed(&mut self, supply: &Supply) {
        self.claims.retain(|&(region, ref claim)| {
            let is_gone = claim.strong_count() == 0
                && self.holes.starting_in(region.start..region.end()).next() == Some(region)
                && supply.source.free_addresses(region.start, region.len).is_ok();
            if is_gone {
                self.holes.fill(region);
                self.regions.remove(region_index(region));
            }
            !is_gone
        });
    }

    /// What must pass before pages that have moved away from these addresses leave them.
    pub(super) fn fences_in(&self, addresses: Range<usize>) -> Vec<Fence> {
        self.aliases.fences_in(addresses)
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
            let fixed =
                wanted.at.iter().flat_map(|&at| self.holes.starting_in(at..at + wanted.len));
            let holes = beside.filter(|hole| hole.len >= min_len).chain(alone).chain(fixed);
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
        within(&self.mapped, run).map(|(&page, _)| page)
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

    pub(super) fn commit(&mut self, supply: &Supply, mapping: Mapping, work: DonorsWork) {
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
        // A growable block may want its addresses back at once.
        let is_left_at_once =
            |(_, donor): &Alias| !work.touches_growable && Area::of(*donor).zone == Zone::Growable;
        let (left, lingering) = old.into_iter().partition(is_left_at_once);
        self.aliases.add(left, Vec::new());
        self.aliases.add(lingering, work.fences);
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

    /// Takes a partition's pages out of use. They keep their memory until each is [evicted](Self::evict).
    pub(super) fn put_to_sleep(&mut self, supply: &Supply, partition: PartitionId) {
        for (extent, page) in split_off(&mut self.mapped, partition) {
            supply.on_left(extent);
            supply.on_stuck(extent.len);
            self.asleep.insert(extent, Some(page));
        }
    }

    /// The sleeping pages that lie wholly in `run`, and whether each still has its memory.
    pub(super) fn asleep_in(&self, run: Extent) -> impl Iterator<Item = (Extent, bool)> {
        within(&self.asleep, run).map(|(&extent, page)| (extent, page.is_some()))
    }

    pub(super) fn regions_of(&self, partition: PartitionId) -> impl Iterator<Item = Extent> {
        self.regions
            .iter()
            .map(|(_, &it)| it)
            .filter(move |&it| Area::of(it).partition == partition)
    }

    /// Returns a sleeping page's memory to the driver. If it cannot be unmapped, it keeps its contents.
    pub(super) fn evict(&mut self, supply: &Supply, extent: Extent) -> Result<()> {
        let slot = self.asleep.get_mut(&extent).expect("the page is asleep");
        slot.iter().try_for_each(|_| supply.source.unmap(extent.start, extent.len))?;
        let Some(page) = slot.take() else { return Ok(()) };
        supply.on_unstuck(extent.len);
        self.release(supply, page, extent.len)
    }

    /// Makes a hole of a sleeping page, if it has no memory.
    pub(super) fn forget(&mut self, extent: Extent) -> bool {
        let is_empty = self.asleep[&extent].is_none();
        if is_empty {
            self.asleep.remove(&extent);
            self.holes.insert(extent);
        }
        is_empty
    }

    /// Gives a sleeping page memory, unless it has some.
    pub(super) fn restore(&mut self, supply: &Supply, extent: Extent) -> Result<()> {
        if self.asleep[&extent].is_none() {
            let page = supply.create_page(extent.len)?;
            if let Err(error) = supply.source.map(extent.start, extent.len, &page) {
                self.release_or_warn(supply, page, extent.len);
                return Err(error);
            }
            supply.on_stuck(extent.len);
            self.asleep.insert(extent, Some(page));
        }
        supply.source.open(extent.start, extent.len)
    }

    /// Puts a partition's pages back in use. Each has memory.
    pub(super) fn wake(&mut self, supply: &Supply, partition: PartitionId) {
        for (extent, page) in split_off(&mut self.asleep, partition) {
            supply.on_unstuck(extent.len);
            supply.on_joined(extent);
            self.mapped.insert(extent, page.expect("it has been restored"));
        }
    }

    /// Repeats the grants of access, for a new peer.
    pub(super) fn reopen(&self, supply: &Supply) -> Result<()> {
        let waking =
            self.asleep.iter().filter(|(_, page)| page.is_some()).map(|(extent, _)| extent);
        self.mapped
            .keys()
            .chain(waking)
            .try_for_each(|page| supply.source.open(page.start, page.len))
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

    /// Panics unless each page has just one state. Returns those that are mapped, and those asleep.
    pub(super) fn validate(&self) -> [Vec<Extent>; 2] {
        let pages: [Vec<_>; 2] =
            [self.mapped.keys().copied().collect(), self.asleep.keys().copied().collect()];
        let all = self.holes.iter().chain(pages.concat()).chain(self.aliases.addresses());
        let regions = self.regions.iter().map(|(_, &region)| region);
        assert_eq!(plan::coalesce(all.collect()), plan::coalesce(regions.collect()));
        pages
    }
}

/// The pages that lie wholly in `run`.
fn within<T>(
    pages: &BTreeMap<Extent, T>,
    run: Extent,
) -> impl DoubleEndedIterator<Item = (&Extent, &T)> {
    let [from, to] = [run.start, run.end()].map(|start| Extent { start, len: 0, region: 0 });
    pages.range(from..to).filter(move |(page, _)| page.end() <= run.end())
}

fn split_off<T>(pages: &mut BTreeMap<Extent, T>, partition: PartitionId) -> BTreeMap<Extent, T> {
    let all = std::mem::take(pages).into_iter();
    let (taken, rest) = all.partition(|&(page, _)| Area::of(page).partition == partition);
    *pages = rest;
    taken
}
