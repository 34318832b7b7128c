//! Putting a block together from free ranges, unmapped addresses and pages that can move.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::tiers::Tiers;
use crate::backend::Fence;
use crate::cache::{Cache, IdleRange, Pick};
use crate::error::Result;
use crate::heap::{Area, Backing, DonorsWork, Plan, Room, Wanted, Zone, subtract};
use crate::order::{CLEAN, Cover, Home, Need};
use crate::policy::{BASE_PAGE, CANDIDATES};
use crate::range::Extent;

/// Whose free ranges a new block may be put together from, beside the free list.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Reach {
    /// The longest ones at the edges of the asking cache's memory. No page moves.
    Edges,
    /// Those of the asking cache that could give a page.
    Pages,
    /// All of the asking cache's that could be of use.
    Own,
    /// Also those of other caches that no work can touch.
    Completed,
    Everyone,
}

/// One attempt to find memory for a cache.
#[derive(Clone, Copy)]
pub(super) struct Gather<'a> {
    pub tiers: &'a Tiers,
    pub asking: &'a Cache,
    pub wanted: Wanted,
    pub reach: Reach,
    /// The heap moves pages, as far as it has any, rather than reserve more than this.
    pub wished: usize,
    /// The attempt fails rather than reserve more than this.
    pub most: usize,
}

pub(super) struct Gathered {
    pub extent: Extent,
    /// Covers the work that can still touch the memory.
    pub stamp: u64,
}

/// A plan, and the memory that it uses, which is nobody else's until it is put back.
struct Draft<'a> {
    plan: Plan,
    from_free_list: Vec<Extent>,
    loans: Vec<Loan<'a>>,
}

/// Free ranges that were taken off one cache.
struct Loan<'a> {
    cache: &'a Cache,
    home: Option<Arc<Home>>,
    ranges: Vec<IdleRange>,
}

/// Whether the asking stream could be made to wait for the work that can still touch a draft's memory.
enum Ordered<'a> {
    /// The stamp is the new block's, and the fences are those of the pages that move.
    Yes { stamp: u64, fences: Vec<Fence> },
    /// The work of this lender cannot be fenced.
    NotAfter(&'a Cache),
}

impl<'a> Gather<'a> {
    /// Uses idle memory within reach, and new memory if there is room.
    pub(super) fn run(&self, backing: &mut Backing) -> Result<Option<Gathered>> {
        let is_paged = backing.ensure_addresses(self.wanted)?;
        let home = self.asking.home();
        let mut lenders: Vec<&Cache> = match self.reach {
            Reach::Edges | Reach::Pages | Reach::Own => vec![self.asking],
            Reach::Completed | Reach::Everyone => self.tiers.caches.iter().collect(),
        };
        while let Some(draft) = self.draft(backing, home.as_deref(), &lenders) {
            let ceiling = backing.ceiling();
            let outcome = match draft.order(home.as_deref()) {
                Ok(Ordered::Yes { stamp, fences }) => {
                    let touches_growable =
                        draft.loans.iter().flat_map(|it| &it.ranges).any(is_busy_growable);
                    self.map(backing, &draft.plan, stamp, DonorsWork { fences, touches_growable })
                }
                Ok(Ordered::NotAfter(unreachable)) => {
                    lenders.retain(|cache| !cache.is(unreachable));
                    self.put_back(draft);
                    continue;
                }
                Err(error) => Err(error),
            };
            if matches!(outcome, Ok(Some(_))) {
                self.tiers.heap.free_list().on_needed();
                return outcome;
            }
            self.put_back(draft);
            // Once the driver has said how much it has, another plan may fit.
            if outcome.is_err() || backing.ceiling() >= ceiling {
                return outcome;
            }
        }
        if is_paged || backing.room(self.most) < self.wanted.len {
            return Ok(None);
        }
        Ok(backing.add_segment(self.wanted)?.map(|extent| Gathered { extent, stamp: CLEAN }))
    }

    fn draft(
        &self,
        backing: &Backing,
        home: Option<&Home>,
        lenders: &[&'a Cache],
    ) -> Option<Draft<'a>> {
        let mut free_list = self.tiers.heap.free_list();
        let listed = match self.reach {
            Reach::Edges => free_list.drain_longest(self.wanted.area, CANDIDATES),
            Reach::Pages => {
                [free_list.drain(BASE_PAGE), free_list.drain_longest(self.wanted.area, CANDIDATES)]
                    .concat()
            }
            _ => free_list.drain(0),
        };
        let mut loans: Vec<Loan> = lenders.iter().map(|cache| self.borrow(cache, home)).collect();

        let idle_where = |is_picked: fn(&IdleRange) -> bool| {
            let lent = loans.iter().flat_map(|loan| &loan.ranges).filter(|idle| is_picked(idle));
            listed.iter().copied().chain(lent.map(|idle| idle.extent)).collect::<Vec<_>>()
        };
        let movable = match self.reach {
            Reach::Edges => Vec::new(),
            // Without a fence, nothing would tell when a moved page's old address can be unmapped.
            _ if is_capture(home) => idle_where(|idle| idle.stamp == CLEAN),
            // Its block could not grow again until the work had run.
            Reach::Pages => idle_where(|idle| !is_busy_growable(idle)),
            _ => idle_where(|_| true),
        };
        let room = Room { wished: backing.room(self.wished), most: backing.room(self.most) };
        let mut idle = idle_where(|_| true);
        if self.reach <= Reach::Pages {
            // A small block among large ones would split their room.
            idle.retain(|&extent| Area::of(extent) == self.wanted.area);
        }
        let plan = backing.plan(&idle, &movable, self.wanted, room);

        let mut used: Vec<Extent> = plan.iter().flat_map(|p| p.donors().chain([p.block])).collect();
        used.sort_unstable();
        let used_part = |extent: Extent, put_back: &mut dyn FnMut(Extent)| {
            let left = subtract(extent, &used);
            left.iter().copied().for_each(put_back);
            subtract(extent, &left)
        };
        let from_free_list =
            listed.into_iter().flat_map(|e| used_part(e, &mut |e| free_list.put(e))).collect();
        for loan in loans.iter_mut().filter(|loan| !loan.ranges.is_empty()) {
            let mut state = loan.cache.lock();
            let taken = loan.ranges.iter().flat_map(|&idle| {
                let part = move |extent| IdleRange { extent, ..idle };
                used_part(idle.extent, &mut |e| state.put_back(part(e))).into_iter().map(part)
            });
            loan.ranges = taken.collect();
        }
        drop(free_list);
        plan.map(|plan| Draft { plan, from_free_list, loans })
    }

    /// Takes off a cache the ranges that are within reach and could be of use.
    fn borrow(&self, cache: &'a Cache, asking: Option<&Home>) -> Loan<'a> {
        let (home, is_asking) = (cache.home(), cache.is(self.asking));
        let is_in_order = is_asking || asking.zip(home.as_ref()).is_some_and(|(a, b)| a.follows(b));
        // Another thread's stream gets no new fence here.
        let elsewhere = home.as_ref().filter(|it| !is_in_order && it.stream.is_used_elsewhere());
        let mut state = cache.lock();
        // Read under the lock: a later free could merge with fenced memory, and hide it behind a newer stamp.
        let fenced = elsewhere.map_or(u64::MAX, |home| home.timeline.fenced());
        // A vacant cache can be bound at any time, but it gets memory only from the free list.
        if !state.still_has(home.as_ref()) {
            return Loan { cache, home, ranges: Vec::new() };
        }
        let passed = match &home {
            Some(home) if !home.is_held_by_graph() => home.timeline.passed(),
            _ => CLEAN,
        };
        // A capture can wait for nothing outside it.
        let can_wait = !is_capture(asking) || is_in_order;
        let takes_all = is_asking || self.reach == Reach::Everyone && can_wait;
        let up_to = if takes_all { fenced } else { passed };
        let mut ranges = Vec::new();
        match self.reach {
            Reach::Edges => ranges = state.drain_longest_edges(self.wanted.area.zone),
            Reach::Pages => {
                ranges = state.drain_longest_edges(self.wanted.area.zone);
                ranges.extend(state.drain(Pick::AtLeast(BASE_PAGE), up_to));
            }
            _ if is_asking || !state.is_held_by_graph() => {
                // A shorter range between two live blocks can neither hold the block nor give a page.
                ranges = state.drain(Pick::AtLeast(self.wanted.len.min(BASE_PAGE)), up_to);
                ranges
                    .extend(Zone::ALL.into_iter().flat_map(|zone| state.drain_edges(zone, up_to)));
            }
            _ => {}
        }
        ranges.iter_mut().filter(|idle| idle.stamp <= passed).for_each(|idle| idle.stamp = CLEAN);
        Loan { cache, home, ranges }
    }

    fn map(
        &self,
        backing: &mut Backing,
        plan: &Plan,
        stamp: u64,
        work: DonorsWork,
    ) -> Result<Option<Gathered>> {
        let moves_busy_pages = !work.fences.is_empty() && plan.donors().next().is_some();
        let Some(()) = backing.carry_out(plan, work)? else { return Ok(None) };
        let mut extent = plan.block;
        match plan.tail() {
            // Work may still touch a moved page, so all of it goes to the cache that waits.
            Some(tail) if moves_busy_pages => extent.len += tail.len,
            Some(tail) => self.tiers.heap.free_list().put(tail),
            None => {}
        }
        Ok(Some(Gathered { extent, stamp }))
    }

    fn put_back(&self, Draft { from_free_list, loans, .. }: Draft) {
        from_free_list.into_iter().for_each(|extent| self.tiers.heap.free_list().put(extent));
        for Loan { cache, ranges, .. } in loans {
            ranges.into_iter().for_each(|idle| cache.lock().put_back(idle));
        }
    }
}

impl<'a> Draft<'a> {
    /// Makes `home` wait for the work that can still touch the lent memory.
    fn order(&self, home: Option<&Home>) -> Result<Ordered<'a>> {
        let (mut stamp, mut fences, mut foreign) = (CLEAN, Vec::new(), Vec::new());
        let Some(home) = home else { return Ok(Ordered::Yes { stamp, fences }) };
        let moves_pages = self.plan.donors().next().is_some();
        for loan in &self.loans {
            let newest = loan.ranges.iter().map(|idle| idle.stamp).max().unwrap_or(CLEAN);
            let Some(lender) = loan.home.as_deref().filter(|_| newest != CLEAN) else { continue };
            let is_ordered = std::ptr::eq(lender, home) || home.follows(lender);
            if is_ordered {
                stamp = stamp.max(newest);
                if !moves_pages || home.graph.is_some() {
                    continue;
                }
            } else if !home.stream.driver.is_running(home.stream.raw)? {
                return Ok(Ordered::NotAfter(loan.cache));
            }
            match lender
                .timeline
                .cover(newest, if is_ordered { Need::Order } else { Need::Pressure })
            {
                Ok(Cover::Nothing) => {}
                Ok(Cover::Fence(fence)) => {
                    foreign.extend((!is_ordered).then(|| fence.clone()));
                    fences.push(fence);
                }
                Ok(Cover::Unreachable) | Err(_) => return Ok(Ordered::NotAfter(loan.cache)),
            }
        }
        foreign.iter().try_for_each(|fence| fence.hold_back(home.stream.raw))?;
        if !foreign.is_empty() {
            // Stamped as a free is, since this may be the last chance to fence a borrowed stream.
            stamp = home.timeline.stamp_free(self.plan.block.len);
        }
        Ok(Ordered::Yes { stamp, fences })
    }
}

fn is_busy_growable(idle: &IdleRange) -> bool {
    idle.zone == Zone::Growable && idle.stamp != CLEAN
}

fn is_capture(home: Option<&Home>) -> bool {
    home.is_some_and(|home| home.graph.is_some())
}
