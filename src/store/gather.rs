//! Putting a block together from free ranges, unmapped addresses and pages that can move.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::tiers::Tiers;
use crate::backend::Fence;
use crate::cache::{Cache, IdleRange};
use crate::error::Result;
use crate::heap::{Backing, Plan, Wanted, Zone, subtract};
use crate::order::{CLEAN, Cover, Need, Timeline};
use crate::range::Extent;

/// Whose free ranges a new block may be put together from, beside the free list.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Reach {
    /// Those at the edges of the asking cache's memory. No page moves.
    Edges,
    Own,
    /// Also those of other caches that no work can touch.
    Completed,
    Everyone,
}

/// One attempt to find memory for a cache.
pub(super) struct Gather<'a> {
    pub tiers: &'a Tiers,
    pub asking: &'a Cache,
    pub wanted: Wanted,
    pub reach: Reach,
    /// The heap moves pages rather than grow beyond this.
    pub allowance: usize,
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
    timeline: Option<Arc<Timeline>>,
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
        backing.ensure_addresses(self.wanted.len, self.wanted.zone)?;
        let home = self.asking.timeline();
        let mut lenders: Vec<&Cache> = match self.reach {
            Reach::Edges | Reach::Own => vec![self.asking],
            Reach::Completed | Reach::Everyone => self.tiers.caches.iter().collect(),
        };
        while let Some(draft) = self.draft(backing, home.as_deref(), &lenders) {
            let outcome = match draft.order(home.as_deref()) {
                Ok(Ordered::Yes { stamp, fences }) => self.map(backing, &draft.plan, stamp, fences),
                Ok(Ordered::NotAfter(unreachable)) => {
                    lenders.retain(|cache| !cache.is(unreachable));
                    self.put_back(draft);
                    continue;
                }
                Err(error) => Err(error),
            };
            if !matches!(outcome, Ok(Some(_))) {
                self.put_back(draft);
            }
            return outcome;
        }
        if backing.is_paged(self.wanted.zone) {
            return Ok(None);
        }
        Ok(backing.add_segment(self.wanted)?.map(|extent| Gathered { extent, stamp: CLEAN }))
    }

    fn draft(
        &self,
        backing: &Backing,
        home: Option<&Timeline>,
        lenders: &[&'a Cache],
    ) -> Option<Draft<'a>> {
        let mut free_list = self.tiers.heap.free_list();
        let listed = free_list.drain((self.reach == Reach::Edges).then_some(self.wanted.zone));
        let mut loans: Vec<Loan> = lenders.iter().map(|cache| self.borrow(cache, home)).collect();

        let idle_up_to = |stamp| {
            let lent =
                loans.iter().flat_map(|loan| &loan.ranges).filter(|idle| idle.stamp <= stamp);
            listed.iter().copied().chain(lent.map(|idle| idle.extent)).collect::<Vec<_>>()
        };
        let movable = match self.reach {
            Reach::Edges => Vec::new(),
            // Without a fence, nothing would tell when a moved page's old address can be unmapped.
            _ if is_capture(home) => idle_up_to(CLEAN),
            _ => idle_up_to(u64::MAX),
        };
        let plan = backing.plan(&idle_up_to(u64::MAX), movable, self.wanted, self.allowance);

        let mut used: Vec<Extent> =
            plan.iter().flat_map(|p| p.donors.iter().chain([&p.block])).copied().collect();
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
    fn borrow(&self, cache: &'a Cache, home: Option<&Timeline>) -> Loan<'a> {
        let (timeline, is_asking) = (cache.timeline(), cache.is(self.asking));
        let is_in_order = is_asking || in_stream_order(timeline.as_deref(), home);
        // Another thread's stream gets no new fence here.
        let elsewhere =
            timeline.as_ref().filter(|it| !is_in_order && it.stream.is_used_elsewhere());
        let fenced = elsewhere.map_or(u64::MAX, |timeline| timeline.fenced());
        let mut state = cache.lock();
        // A vacant cache can be bound at any time, but it gets memory only from the free list.
        if state.timeline().map(Arc::as_ptr) != timeline.as_ref().map(Arc::as_ptr) {
            return Loan { cache, timeline, ranges: Vec::new() };
        }
        let passed = match &timeline {
            Some(timeline) if !timeline.is_held_by_graph() => timeline.passed(),
            _ => CLEAN,
        };
        // A capture can wait for nothing outside it.
        let can_wait = !is_capture(home) || is_in_order;
        let takes_all = is_asking || self.reach == Reach::Everyone && can_wait;
        let up_to = if takes_all { fenced } else { passed };
        let mut ranges = Vec::new();
        if self.reach == Reach::Edges {
            ranges = state.drain_edges(self.wanted.zone, up_to);
        } else if is_asking || !state.is_held_by_graph() {
            // A shorter range between two live blocks can neither hold the block nor give a page.
            ranges = state.drain(self.wanted.len.min(self.tiers.heap.page()), up_to);
            ranges.extend(Zone::ALL.into_iter().flat_map(|zone| state.drain_edges(zone, up_to)));
        }
        ranges.iter_mut().filter(|idle| idle.stamp <= passed).for_each(|idle| idle.stamp = CLEAN);
        Loan { cache, timeline, ranges }
    }

    fn map(
        &self,
        backing: &mut Backing,
        plan: &Plan,
        stamp: u64,
        fences: Vec<Fence>,
    ) -> Result<Option<Gathered>> {
        let moves_busy_pages = !fences.is_empty() && !plan.donors.is_empty();
        let Some(()) = backing.carry_out(plan, fences)? else { return Ok(None) };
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
    fn order(&self, home: Option<&Timeline>) -> Result<Ordered<'a>> {
        let (mut stamp, mut fences, mut foreign) = (CLEAN, Vec::new(), Vec::new());
        let Some(home) = home else { return Ok(Ordered::Yes { stamp, fences }) };
        let mut has_borrowed = false;
        for loan in &self.loans {
            let newest = loan.ranges.iter().map(|idle| idle.stamp).max().unwrap_or(CLEAN);
            let Some(lender) = loan.timeline.as_deref().filter(|_| newest != CLEAN) else {
                continue;
            };
            let is_home = std::ptr::eq(lender, home);
            let is_ordered = is_home || in_stream_order(Some(lender), Some(home));
            if is_home {
                stamp = newest;
            }
            has_borrowed |= !is_home;
            if !is_home && home.graph.is_some() {
                let work = lender.cover(newest, Need::Order);
                home.on_took_busy_memory(work.unwrap_or(Cover::Unreachable));
            }
            if is_ordered && (self.plan.donors.is_empty() || home.graph.is_some()) {
                continue;
            }
            match lender.cover(newest, if is_home { Need::Order } else { Need::Pressure }) {
                Ok(Cover::Nothing) => {}
                Ok(Cover::Fence(fence)) => {
                    foreign.extend((!is_ordered).then(|| fence.clone()));
                    fences.push(fence);
                }
                Ok(Cover::Unreachable) | Err(_) => return Ok(Ordered::NotAfter(loan.cache)),
            }
        }
        foreign.iter().try_for_each(|fence| fence.hold_back(home.stream.raw))?;
        // Stamped as a free is, since this may be the last chance to fence a borrowed stream.
        Ok(Ordered::Yes {
            stamp: if has_borrowed { home.stamp_free(self.plan.block.len) } else { stamp },
            fences,
        })
    }
}

fn is_capture(timeline: Option<&Timeline>) -> bool {
    timeline.is_some_and(|timeline| timeline.graph.is_some())
}

/// Whether work queued on `home` from now on runs after that of `other` anyway.
fn in_stream_order(other: Option<&Timeline>, home: Option<&Timeline>) -> bool {
    let Some((other, home)) = other.zip(home) else { return false };
    (other.stream.raw, other.stream.kind) == (home.stream.raw, home.stream.kind) && !home.eager
}
