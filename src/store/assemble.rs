//! Putting a block together from free ranges, unmapped addresses and pages that can move.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::lane::{Idle, Lane};
use super::{Order, Store};
use crate::backend::Fence;
use crate::error::Result;
use crate::heap::{Backing, Plan, Zone, subtract};
use crate::order::{CLEAN, Cover, Need, Timeline};
use crate::range::Extent;

/// Whose free ranges a new block may be put together from, beside the stock.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Reach {
    /// Those at the edges of the asking lane's memory. No page moves.
    Edges,
    Own,
    /// Also those of other lanes that no work can touch.
    Completed,
    Everyone,
}

/// Memory for the asking lane, and the stamp that covers the work that can still touch it.
pub(super) type Grant = (Extent, u64);

/// A lane's free ranges, taken off it while a plan is made.
struct Loan<'a> {
    lane: &'a Lane,
    timeline: Option<Arc<Timeline>>,
    ranges: Vec<Idle>,
}

impl Store {
    /// Puts `len` bytes together from idle memory within `reach`, and from new memory if there is room.
    pub(super) fn grow(
        &self,
        backing: &mut Backing,
        lane: &Lane,
        len: usize,
        order: &Order,
        reach: Reach,
    ) -> Result<Option<Grant>> {
        let wanted = (len, order.align, order.zone);
        backing.ensure_addresses(len, order.zone)?;
        let home = lane.lock().timeline.clone();
        let mut excused: Vec<&Lane> = Vec::new();
        while let Some((plan, stocked, loans)) = self.draft(backing, lane, wanted, reach, &excused)
        {
            let outcome = match order_after(&loans, home.as_deref(), &plan) {
                Ok(Ok((stamp, fences))) => {
                    let is_busy = !fences.is_empty() && !plan.donors.is_empty();
                    backing.carry_out(&plan, fences).map(|done| done.then_some((stamp, is_busy)))
                }
                Ok(Err(unreachable)) => {
                    excused.push(unreachable);
                    self.restore(stocked, loans);
                    continue;
                }
                Err(error) => Err(error),
            };
            if let Ok(Some((stamp, is_busy))) = outcome {
                let mut granted = plan.block;
                match plan.tail() {
                    // Work may still touch a moved page, so all of it goes to the lane that waits.
                    Some(tail) if is_busy => granted.len += tail.len,
                    Some(tail) => self.heap.stock.lock().put(tail),
                    None => {}
                }
                return Ok(Some((granted, stamp)));
            }
            self.restore(stocked, loans);
            return outcome.map(|_| None);
        }
        if backing.is_paged(order.zone) {
            return Ok(None);
        }
        Ok(backing.add_segment(wanted)?.map(|extent| (extent, CLEAN)))
    }

    /// Makes a plan, and takes the memory that it uses out of the stock and off the lanes.
    fn draft<'a>(
        &'a self,
        backing: &Backing,
        asking: &'a Lane,
        wanted @ (len, _, zone): (usize, usize, Zone),
        reach: Reach,
        excused: &[&Lane],
    ) -> Option<(Plan, Vec<Extent>, Vec<Loan<'a>>)> {
        let mut stock = self.heap.stock.lock();
        let stocked = stock.drain((reach == Reach::Edges).then_some(zone));
        let home = asking.lock().timeline.clone();
        let capturing = home.as_ref().is_some_and(|home| home.graph.is_some());

        let lenders: Vec<&Lane> =
            if reach > Reach::Own { self.lanes.iter().collect() } else { vec![asking] };
        let lenders =
            lenders.into_iter().filter(|&lane| !excused.iter().any(|&e| std::ptr::eq(e, lane)));
        let loans = lenders.map(|lane| {
            let mut state = lane.lock();
            let timeline = state.timeline.clone();
            let is_asking = std::ptr::eq(lane, asking);
            let passed = match &timeline {
                Some(timeline) if !timeline.is_held_by_graph() => timeline.passed(),
                _ => CLEAN,
            };
            // A capture can wait for nothing outside it.
            let can_wait = !capturing || in_stream_order(timeline.as_deref(), home.as_deref());
            let up_to =
                if is_asking || reach == Reach::Everyone && can_wait { u64::MAX } else { passed };
            let mut ranges = Vec::new();
            if reach == Reach::Edges {
                ranges = state.drain_edges(zone, up_to);
            } else if is_asking || !state.is_held_by_graph() {
                // A shorter range between two live blocks can neither hold the block nor give a page.
                ranges = state.drain(len.min(self.heap.page), up_to);
                ranges
                    .extend(Zone::ALL.into_iter().flat_map(|zone| state.drain_edges(zone, up_to)));
            }
            ranges
                .iter_mut()
                .filter(|idle| idle.stamp <= passed)
                .for_each(|idle| idle.stamp = CLEAN);
            Loan { lane, timeline, ranges }
        });
        let mut loans: Vec<Loan> = loans.collect();

        let lent = || loans.iter().flat_map(|loan| &loan.ranges);
        let idle: Vec<Extent> =
            stocked.iter().copied().chain(lent().map(|idle| idle.extent)).collect();
        let movable = match reach {
            Reach::Edges => Vec::new(),
            // Without a fence, nothing would tell when a moved page's old address can be unmapped.
            _ if capturing => {
                let clean = lent().filter(|idle| idle.stamp == CLEAN).map(|idle| idle.extent);
                stocked.iter().copied().chain(clean).collect()
            }
            _ => idle.clone(),
        };
        let plan = backing.plan(&idle, movable, wanted);

        let mut used: Vec<Extent> =
            plan.iter().flat_map(|p| p.donors.iter().chain([&p.block])).copied().collect();
        used.sort_unstable();
        let taken_of = |extent: Extent, put_back: &mut dyn FnMut(Extent)| {
            let left = subtract(extent, &used);
            left.iter().copied().for_each(put_back);
            subtract(extent, &left)
        };
        let stocked =
            stocked.into_iter().flat_map(|e| taken_of(e, &mut |e| stock.put(e))).collect();
        for loan in loans.iter_mut().filter(|loan| !loan.ranges.is_empty()) {
            let mut state = loan.lane.lock();
            let taken = loan.ranges.iter().flat_map(|&idle| {
                let taken =
                    taken_of(idle.extent, &mut |extent| state.put_back(Idle { extent, ..idle }));
                taken.into_iter().map(move |extent| Idle { extent, ..idle })
            });
            loan.ranges = taken.collect();
        }
        drop(stock);
        plan.map(|plan| (plan, stocked, loans))
    }

    fn restore(&self, stocked: Vec<Extent>, loans: Vec<Loan>) {
        stocked.into_iter().for_each(|extent| self.heap.stock.lock().put(extent));
        for Loan { lane, ranges, .. } in loans {
            ranges.into_iter().for_each(|idle| lane.lock().put_back(idle));
        }
    }
}

/// Whether work queued on `home` from now on runs after that of `other` anyway.
fn in_stream_order(other: Option<&Timeline>, home: Option<&Timeline>) -> bool {
    matches!((other, home), (Some(other), Some(home)) if other.stream.raw == home.stream.raw && !other.eager && !home.eager)
}

/// Makes `home` wait for the work that can still touch the lent memory. Returns the stamp of the new
/// block and the fences of the moved pages, or else a lender whose work cannot be fenced.
#[allow(clippy::type_complexity)]
fn order_after<'a>(
    loans: &[Loan<'a>],
    home: Option<&Timeline>,
    plan: &Plan,
) -> Result<Result<(u64, Vec<Fence>), &'a Lane>> {
    let Some(home) = home else { return Ok(Ok((CLEAN, Vec::new()))) };
    let (mut stamp, mut fences, mut foreign) = (CLEAN, Vec::new(), Vec::new());
    let mut borrowed = false;
    for loan in loans {
        let newest = loan.ranges.iter().map(|idle| idle.stamp).max().unwrap_or(CLEAN);
        let Some(lender) = loan.timeline.as_deref().filter(|_| newest != CLEAN) else { continue };
        let is_home = std::ptr::eq(lender, home);
        let ordered = is_home || in_stream_order(Some(lender), Some(home));
        if is_home {
            stamp = newest;
        }
        borrowed |= !is_home;
        if ordered && (plan.donors.is_empty() || home.graph.is_some()) {
            continue;
        }
        match lender.cover(newest, if is_home { Need::Order } else { Need::Pressure }) {
            Ok(Cover::Nothing) => {}
            Ok(Cover::Fence(fence)) => {
                foreign.extend((!ordered).then(|| fence.clone()));
                fences.push(fence);
            }
            Ok(Cover::Unreachable) | Err(_) => return Ok(Err(loan.lane)),
        }
    }
    foreign.iter().try_for_each(|fence| fence.hold_back(home.stream.raw))?;
    // Stamped as a free is, since this may be the last chance to fence a borrowed stream.
    Ok(Ok((if borrowed { home.stamp_free() } else { stamp }, fences)))
}
