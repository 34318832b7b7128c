//! A constant-time, good-fit range allocator: lengths in, addresses out.
//!
//! It never touches the memory that it manages. Unlike most of its kind it can be given more ranges
//! and can give free ones away, which is how memory travels between the heap and the caches.
#![forbid(unsafe_code)]

mod bins;
mod extent;
#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use bins::{Bins, NIL, bin_of};
pub(crate) use extent::{Extent, GRAIN};

/// How many ranges of a bin are compared in search of the best fit.
const PROBES: usize = 4;
/// A search by address leaves a landmark after this many nodes.
const STRIDE: usize = 16;

/// The claim to an allocated range. It cannot be copied, so a range cannot be freed twice.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RangeId(NonZeroUsize);

impl RangeId {
    /// A second claim, for owners that agree on which of them frees the range.
    pub(crate) fn duplicate(&self) -> Self {
        Self(self.0)
    }

    #[inline(always)]
    fn node(&self) -> u32 {
        self.0.get() as u32
    }
}

pub(crate) struct Placed {
    pub id: RangeId,
    pub start: usize,
    pub len: usize,
    /// The highest stamp with which any part of the range was freed.
    pub stamp: u64,
}

enum State<T> {
    /// Addresses that are not ours.
    Gap,
    Free {
        stamp: u64,
        /// `bin_of(len)`, on whose list it is, unless it is the top.
        bin: u32,
        prev: u32,
        next: u32,
    },
    Used(T),
    /// A node that stands for nothing, on the spare list.
    Spare {
        next: u32,
    },
}

struct Node<T> {
    start: usize,
    len: usize,
    region: u64,
    below: u32,
    above: u32,
    state: State<T>,
}

/// The nodes tile the whole address space, in a ring linked by `below` and `above`. The lowest and
/// highest are gaps. No other gaps are neighbours, nor are two free nodes of one region.
///
/// If it `spares_top`, a free range just below the highest gap is the *top*. That is on no list, and
/// serves only what no other can: new memory joins it, so a block there would make growth larger.
///
/// Each allocated range carries a `T`. Each free one carries a *stamp*, which merging raises to the
/// highest of its parts.
pub(crate) struct Ranges<T> {
    nodes: Vec<Node<T>>,
    spare: u32,
    spares_top: bool,
    top: u32,
    bins: Bins,
    /// The gaps, by their first address.
    gaps: BTreeMap<usize, u32>,
    /// Where some nodes began when [`used_at`](Self::used_at) passed them. Nothing else keeps this up.
    landmarks: BTreeMap<usize, u32>,
    free_bytes: usize,
}

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self::new(false)
    }
}

impl<T> Ranges<T> {
    pub(crate) fn new(spares_top: bool) -> Self {
        let (nodes, bins, gaps, landmarks) = Default::default();
        Self { nodes, spare: NIL, spares_top, top: NIL, bins, gaps, landmarks, free_bytes: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.gaps.len() < 2
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    /// Whether `extent` carries on where the top stops.
    pub(crate) fn extends_top(&self, extent: Extent) -> bool {
        self.top != NIL && self.extent_of(self.top).continues_into(extent)
    }

    /// Adds free addresses.
    pub(crate) fn insert(&mut self, extent: Extent, stamp: u64) {
        let node = self.fill_gap(extent);
        self.release(node, stamp);
    }

    /// Adds addresses that are allocated from the start.
    pub(crate) fn insert_used(&mut self, extent: Extent, value: T) -> RangeId {
        let node = self.fill_gap(extent);
        self.occupy(node, value)
    }

    /// Allocates `len` bytes, a positive multiple of [`GRAIN`], at a multiple of `align`.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, len: usize, align: usize, value: T) -> Option<Placed> {
        let mut node = self.find(len, align)?;
        let stamp = self.unlink(node);
        let skip = self.node(node).start.wrapping_neg() & (align - 1);
        if skip != 0 {
            let front = node;
            node = self.split(front, skip);
            self.link(front, stamp);
        }
        if self.node(node).len > len {
            let rest = self.split(node, len);
            self.link(rest, stamp);
        }
        Some(Placed { start: self.node(node).start, len, id: self.occupy(node, value), stamp })
    }

    #[inline]
    pub(crate) fn free(&mut self, id: RangeId, stamp: u64) {
        self.release(id.node(), stamp);
    }

    /// Forgets an allocated range: its addresses are no longer ours.
    pub(crate) fn remove(&mut self, id: RangeId) -> Extent {
        self.open_gap(id.node())
    }

    /// Gives away each free range of about `min_len` or more whose stamp is `wanted`.
    pub(crate) fn drain(
        &mut self,
        min_len: usize,
        wanted: impl Fn(u64) -> bool,
    ) -> Vec<(Extent, u64)> {
        let nodes = self.free_nodes(min_len).filter(|&(_, stamp)| wanted(stamp));
        let nodes = nodes.map(|(node, _)| node).collect();
        self.give_away(nodes)
    }

    /// Gives away each free range that borders on addresses that are not ours, if its stamp is `wanted`.
    pub(crate) fn drain_edges(&mut self, wanted: impl Fn(u64) -> bool) -> Vec<(Extent, u64)> {
        let gaps = self.gaps.values().map(|&gap| self.node(gap));
        let mut nodes: Vec<u32> = gaps.flat_map(|gap| [gap.below, gap.above]).collect();
        nodes.retain(
            |&node| matches!(self.node(node).state, State::Free { stamp, .. } if wanted(stamp)),
        );
        nodes.dedup();
        self.give_away(nodes)
    }

    /// The same, but it looks only at the `count` longest free ranges.
    pub(crate) fn drain_longest_edges(&mut self, count: usize) -> Vec<(Extent, u64)> {
        let is_gap = |node| matches!(self.node(node).state, State::Gap);
        let is_edge = |&node: &u32| is_gap(self.node(node).below) || is_gap(self.node(node).above);
        let nodes = self.longest_first().take(count).filter(is_edge).collect();
        self.give_away(nodes)
    }

    /// The length of a free range that is within a bin of the longest.
    pub(crate) fn longest(&self) -> usize {
        self.longest_first().take(2).map(|node| self.node(node).len).max().unwrap_or(0)
    }

    /// The top, and then the other free ranges by falling bin.
    fn longest_first(&self) -> impl Iterator<Item = u32> {
        let listed = self.bins.occupied_downwards().flat_map(|bin| self.list(self.bins.head(bin)));
        self.list(self.top).chain(listed).map(|(node, _)| node)
    }

    /// The free ranges of about `min_len` or more, with their stamps.
    pub(crate) fn free_ranges(&self, min_len: usize) -> impl Iterator<Item = (Extent, u64)> {
        self.free_nodes(min_len).map(|(node, stamp)| (self.extent_of(node), stamp))
    }

    /// The allocated ranges, in no order.
    pub(crate) fn used(&self) -> impl Iterator<Item = (Extent, &T)> {
        (0..self.nodes.len() as u32).filter_map(|node| match &self.node(node).state {
            State::Used(value) => Some((self.extent_of(node), value)),
            _ => None,
        })
    }

    /// The allocated range that holds `address`.
    ///
    /// An index that was always right would slow every split and merge. So this walks up from the
    /// nearest landmark that is still true, and leaves new ones: the amortised time is logarithmic.
    pub(crate) fn used_at(&mut self, address: usize) -> Option<(Extent, &T)> {
        if self.landmarks.len() > self.nodes.len() {
            self.landmarks.clear();
        }
        let (_, &gap) = self.gaps.range(..=address).next_back()?;
        let mut node = gap;
        while let Some((&start, &mark)) =
            self.landmarks.range(self.node(gap).start..=address).next_back()
        {
            if self.node(mark).start == start
                && !matches!(self.node(mark).state, State::Spare { .. })
            {
                node = mark;
                break;
            }
            self.landmarks.remove(&start);
        }
        let mut steps = 0;
        while self.extent_of(node).end() <= address && node != self.highest_gap() {
            node = self.node(node).above;
            steps += 1;
            if steps % STRIDE == 0 {
                self.landmarks.insert(self.node(node).start, node);
            }
        }
        let State::Used(value) = &self.node(node).state else { return None };
        Some((self.extent_of(node), value))
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: &RangeId) -> (Extent, &mut T) {
        match *self.node_mut(id.node()) {
            Node { start, len, region, state: State::Used(ref mut value), .. } => {
                (Extent { start, len, region }, value)
            }
            _ => unreachable!("a RangeId names an allocated range"),
        }
    }

    /// The tightest and then the lowest of the first few ranges in the request's own bin, or else the
    /// head of the next bin in which every range fits, or else the top.
    #[inline(always)]
    fn find(&self, len: usize, align: usize) -> Option<u32> {
        let fits = |node| {
            let Node { start, len: room, .. } = *self.node(node);
            room >= len + (start.wrapping_neg() & (align - 1))
        };
        let own = bin_of(len);
        let probed = self.list(self.bins.head(own)).take(PROBES).map(|(node, _)| node);
        let rank = |&node: &u32| (self.node(node).len, self.node(node).start);
        if let Some(best) = probed.filter(|&node| fits(node)).min_by_key(rank) {
            return Some(best);
        }
        let bin = if align > GRAIN { bin_of(len + align - GRAIN) } else { own };
        match self.bins.first_from(bin + 1) {
            Some(bin) => Some(self.bins.head(bin)),
            None => Some(self.top).filter(|&top| top != NIL && fits(top)),
        }
    }

    #[inline]
    fn list(&self, mut node: u32) -> impl Iterator<Item = (u32, u64)> {
        std::iter::from_fn(move || {
            if node == NIL {
                return None;
            }
            let State::Free { stamp, next, .. } = self.node(node).state else { return None };
            Some((std::mem::replace(&mut node, next), stamp))
        })
    }

    fn free_nodes(&self, min_len: usize) -> impl Iterator<Item = (u32, u64)> {
        let lowest = bin_of(min_len);
        let top = self.list(self.top).filter(move |&(top, _)| bin_of(self.node(top).len) >= lowest);
        std::iter::successors(self.bins.first_from(lowest), |bin| self.bins.first_from(bin + 1))
            .flat_map(|bin| self.list(self.bins.head(bin)))
            .chain(top)
    }

    fn give_away(&mut self, nodes: Vec<u32>) -> Vec<(Extent, u64)> {
        let give = |node| {
            let stamp = self.unlink(node);
            (self.open_gap(node), stamp)
        };
        nodes.into_iter().map(give).collect()
    }

    #[inline]
    fn occupy(&mut self, node: u32, value: T) -> RangeId {
        self.node_mut(node).state = State::Used(value);
        RangeId(NonZeroUsize::new(node as usize).expect("node 0 is a gap"))
    }

    /// Makes a node free, merged with its free neighbours.
    #[inline(always)]
    fn release(&mut self, mut node: u32, mut stamp: u64) {
        let Node { below, above, region, .. } = *self.node(node);
        let merges = |n: &Node<T>| matches!(n.state, State::Free { .. }) && n.region == region;
        if merges(self.node(above)) {
            stamp = stamp.max(self.unlink(above));
            self.absorb_above(node);
        }
        if merges(self.node(below)) {
            stamp = stamp.max(self.unlink(below));
            self.absorb_above(below);
            node = below;
        }
        self.link(node, stamp);
    }

    /// Cuts a node for `extent` out of the gap that holds it. The caller sets its state.
    fn fill_gap(&mut self, extent: Extent) -> u32 {
        if self.nodes.is_empty() {
            let state = State::Gap;
            self.nodes.push(Node { start: 0, len: !0, region: 0, below: NIL, above: NIL, state });
            self.gaps.insert(0, 0);
        }
        let (&start, &gap) = self.gaps.range(..=extent.start).next_back().expect("a gap at 0");
        assert!(
            extent.start > 0 && extent.len > 0 && extent.end() <= start + self.node(gap).len,
            "{extent:x?} overlaps a range that is already here"
        );
        let node = if start < extent.start {
            self.split(gap, extent.start - start)
        } else {
            self.gaps.remove(&start);
            gap
        };
        if self.node(node).len > extent.len {
            let rest = self.split(node, extent.len);
            self.gaps.insert(extent.end(), rest);
        }
        self.node_mut(node).region = extent.region;
        self.relink(self.top);
        node
    }

    /// Makes a node a gap, merged with the gaps beside it.
    fn open_gap(&mut self, node: u32) -> Extent {
        let extent = self.extent_of(node);
        let Node { below, above, .. } = *self.node(node);
        if matches!(self.node(above).state, State::Gap) {
            self.gaps.remove(&extent.end());
            self.absorb_above(node);
        }
        if matches!(self.node(below).state, State::Gap) {
            self.absorb_above(below);
        } else {
            self.node_mut(node).state = State::Gap;
            self.gaps.insert(extent.start, node);
        }
        if self.spares_top {
            self.relink(self.node(self.highest_gap()).below);
        }
        extent
    }

    /// For a node that may have become the top, or ceased to be.
    fn relink(&mut self, node: u32) {
        if matches!(self.node(node).state, State::Free { .. }) {
            let stamp = self.unlink(node);
            self.link(node, stamp);
        }
    }

    #[inline(always)]
    fn highest_gap(&self) -> u32 {
        self.node(NIL).below
    }

    /// Shortens a node to `keep` bytes, and returns a new one, marked as a gap, for the rest.
    #[inline(always)]
    fn split(&mut self, below: u32, keep: usize) -> u32 {
        if self.spare == NIL {
            self.add_spare();
        }
        let rest = self.spare;
        let State::Spare { next } = self.node(rest).state else {
            unreachable!("on the spare list")
        };
        self.spare = next;
        let node = self.node_mut(below);
        let Node { start, len, region, above, .. } = *node;
        (node.len, node.above) = (keep, rest);
        let (start, len) = (start + keep, len - keep);
        *self.node_mut(rest) = Node { start, len, region, below, above, state: State::Gap };
        self.node_mut(above).below = rest;
        rest
    }

    #[cold]
    fn add_spare(&mut self) {
        if self.nodes.len() == self.nodes.capacity() {
            // Doubling would leave up to half of a large table unused.
            self.nodes.reserve_exact(self.nodes.len() / 4 + 4);
        }
        self.spare = u32::try_from(self.nodes.len()).expect("2^32 ranges need a terabyte");
        let state = State::Spare { next: NIL };
        self.nodes.push(Node { start: 0, len: 0, region: 0, below: NIL, above: NIL, state });
    }

    #[inline(always)]
    fn absorb_above(&mut self, node: u32) {
        let (gone, next) = (self.node(node).above, self.spare);
        let absorbed = self.node_mut(gone);
        let Node { len, above, .. } = *absorbed;
        absorbed.state = State::Spare { next };
        self.spare = gone;
        let grown = self.node_mut(node);
        (grown.len, grown.above) = (grown.len + len, above);
        self.node_mut(above).below = node;
    }

    #[inline(always)]
    fn link(&mut self, node: u32, stamp: u64) {
        let Node { len, above, .. } = *self.node(node);
        self.free_bytes += len;
        if self.spares_top && above == self.highest_gap() {
            self.node_mut(node).state = State::Free { stamp, bin: 0, prev: NIL, next: NIL };
            self.top = node;
            return;
        }
        let bin = bin_of(len);
        let next = self.bins.push(bin, node);
        self.node_mut(node).state = State::Free { stamp, bin: bin as u32, prev: NIL, next };
        if let State::Free { prev, .. } = &mut self.node_mut(next).state {
            *prev = node;
        }
    }

    /// Takes a free node off its list, and returns its stamp.
    #[inline(always)]
    fn unlink(&mut self, node: u32) -> u64 {
        let Node { len, state: State::Free { stamp, bin, prev, next }, .. } = *self.node(node)
        else {
            unreachable!("only free nodes are on a list")
        };
        self.free_bytes -= len;
        if node == self.top {
            self.top = NIL;
            return stamp;
        }
        if let State::Free { prev: link, .. } = &mut self.node_mut(next).state {
            *link = prev;
        }
        match &mut self.node_mut(prev).state {
            State::Free { next: link, .. } => *link = next,
            _ => self.bins.pop(bin as usize, next),
        }
        stamp
    }

    #[inline]
    fn extent_of(&self, node: u32) -> Extent {
        let Node { start, len, region, .. } = *self.node(node);
        Extent { start, len, region }
    }

    #[inline]
    fn node(&self, node: u32) -> &Node<T> {
        &self.nodes[node as usize]
    }

    #[inline]
    fn node_mut(&mut self, node: u32) -> &mut Node<T> {
        &mut self.nodes[node as usize]
    }
}
