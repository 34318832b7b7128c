//! The outline of a run that the page draws. Its size is bounded, however long the run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use slab::Slab;

use super::history::{Change, History, Life, Moment};
use super::summary::largest_first;
use crate::trace::Residency;

/// For each residency, beside those of its peak.
const MAX_BLOCKS: usize = 40_000;
const MAX_PEAK_BLOCKS: usize = 20_000;
const MAX_SAMPLES: usize = 8192;

#[derive(Default)]
pub struct Sketch([(Curve, Gallery); Residency::ALL.len()]);

impl Sketch {
    pub fn add(&mut self, change: &Change, history: &History) {
        let residency = match change {
            Change::Born(life) | Change::Freed(life) => life.residency,
            Change::Refused(refusal) => refusal.residency,
        };
        let (kind, (curve, gallery)) = (history.kind(residency), &mut self.0[residency as usize]);
        curve.add(Sample { at: history.now, live: kind.live, reserved: kind.reserved });
        if let Change::Freed(life) = change {
            gallery.offer(life, history.now);
        }
    }

    /// A residency's samples and blocks, each in the order of events.
    pub fn take(&mut self, residency: Residency, history: &History) -> (Vec<Sample>, Vec<Life>) {
        let (curve, mut gallery) = std::mem::take(&mut self.0[residency as usize]);
        for life in history.live().filter(|life| life.residency == residency) {
            gallery.offer(life, history.now);
        }
        let at_peak = largest_first(history.live_at(&history.kind(residency).peak, residency));
        let kept = gallery.lives.iter().map(|(_, life)| life);
        let lives = kept.chain(at_peak.into_iter().take(MAX_PEAK_BLOCKS));
        let by_birth: BTreeMap<u64, Life> = lives.map(|life| (life.born.event, *life)).collect();
        (curve.finish(), by_birth.into_values().collect())
    }
}

/// The state after one event.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Moment,
    pub live: usize,
    pub reserved: usize,
}

/// A run of events. Its highest state keeps every spike, and its last the level of a quiet spell.
#[derive(Clone, Copy)]
struct Span {
    highest: Sample,
    last: Sample,
}

impl Span {
    fn join(self, later: Self) -> Self {
        let highest = if later.highest.live > self.highest.live { later } else { self }.highest;
        Self { highest, last: later.last }
    }
}

/// Spans of `1 << shift` changes each. When there are too many, neighbours join.
#[derive(Default)]
struct Curve {
    spans: Vec<Span>,
    shift: u32,
    changes: u64,
}

impl Curve {
    fn add(&mut self, sample: Sample) {
        if self.changes >> self.shift == MAX_SAMPLES as u64 / 2 {
            self.spans = self.spans.chunks_exact(2).map(|pair| pair[0].join(pair[1])).collect();
            self.shift += 1;
        }
        let new = Span { highest: sample, last: sample };
        match self.spans.get_mut((self.changes >> self.shift) as usize) {
            Some(span) => *span = span.join(new),
            None => self.spans.push(new),
        }
        self.changes += 1;
    }

    fn finish(self) -> Vec<Sample> {
        let mut samples: Vec<_> =
            self.spans.iter().flat_map(|span| [span.highest, span.last]).collect();
        samples.dedup_by_key(|sample| (sample.at.event, sample.live));
        samples
    }
}

/// The blocks that would cover the most of the chart.
#[derive(Default)]
struct Gallery {
    lives: Slab<Life>,
    /// Each block's area and key, the smallest on top.
    areas: BinaryHeap<Reverse<(u128, usize)>>,
}

impl Gallery {
    fn offer(&mut self, life: &Life, now: Moment) {
        let area = life.size as u128 * u128::from(now.event - life.born.event + 1);
        if self.lives.len() < MAX_BLOCKS {
            self.areas.push(Reverse((area, self.lives.insert(*life))));
        } else if let Some(mut smallest) = self.areas.peek_mut()
            && let Reverse((least, key)) = *smallest
            && least < area
        {
            self.lives[key] = *life;
            *smallest = Reverse((area, key));
        }
    }
}
