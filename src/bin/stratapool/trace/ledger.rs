//! Pairs each free with its allocation, and numbers blocks and streams.

use std::collections::HashMap;

use super::action::Action;
use super::error::{Cause, Error};
use super::format::MAX_STREAMS;
use super::record::{Away, Record};
use super::{Allocation, Entry, Event, Residency, Summary};

#[derive(Default)]
pub(super) struct Ledger {
    /// By residency, then by pointer.
    live: [HashMap<u64, Allocation>; Residency::ALL.len()],
    /// Every slot below `slots` is here or in `live`.
    vacant: Vec<usize>,
    slots: usize,
    /// Allocations of no bytes whose frees are still to come. Their pointers identify nothing.
    empty: u64,
    streams: HashMap<u64, usize>,
    /// The entry of `streams` that was used last, which spares most rows a look-up.
    recent_stream: Option<(u64, usize)>,
    pub summary: Summary,
}

impl Ledger {
    pub fn enter<E: From<Error>>(
        &mut self,
        record: &Record<'_>,
        line: u64,
        visit: &mut impl FnMut(Entry<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.summary.events += 1;
        let stream = (self.stream(record.stream))
            .map_err(|cause| Error::within(self.summary.place(line), cause))?;
        match (record.away, record.action) {
            (Some(Away::Overflow), Action::Allocate) => self.summary.overflowed.add(line),
            (Some(Away::Asleep), Action::Allocate) => self.summary.slept.add(line),
            _ => {}
        }
        match record.action {
            _ if record.away == Some(Away::Asleep) => Ok(()),
            Action::Allocate if record.pointer != 0 || record.size == 0 => {
                self.allocate(record, stream, line, &mut |event| visit(Entry::Event(event)))
            }
            Action::Allocate | Action::Failure => {
                self.summary.recorded_failures.add(line);
                let residency = record.residency.unwrap_or(Residency::Device);
                visit(Entry::Failure { size: record.size, residency, tag: &record.tag })
            }
            Action::Free => match self.free(record, line) {
                Some(allocation) => visit(Entry::Event(Event::Free { allocation, stream })),
                None => Ok(()),
            },
        }
    }

    /// Whether a free names a live block by both its pointer and its size.
    pub fn expects(&self, free: &Record<'_>) -> bool {
        (residencies(free).find_map(|r| self.live[r as usize].get(&free.pointer)))
            .is_some_and(|allocation| allocation.size == free.size)
    }

    fn allocate<E>(
        &mut self,
        record: &Record<'_>,
        stream: usize,
        line: u64,
        visit: &mut impl FnMut(Event<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots += 1;
            self.slots - 1
        });
        let allocation = Allocation {
            slot,
            size: record.size,
            residency: record.residency.unwrap_or(Residency::Device),
            stream,
            handle: record.stream,
            line,
        };
        let tag = &record.tag;
        if allocation.size == 0 {
            self.empty += 1;
            self.vacant.push(slot);
            visit(Event::Allocate { allocation, tag })?;
            return visit(Event::Free { allocation, stream });
        }
        let live = &mut self.live[allocation.residency as usize];
        // An address that is handed out again was freed, though the log lost the row.
        if let Some(allocation) = live.insert(record.pointer, allocation) {
            self.summary.duplicate_pointers.add(line);
            self.vacant.push(allocation.slot);
            let stream = allocation.stream;
            visit(Event::Free { allocation, stream })?;
        }
        visit(Event::Allocate { allocation, tag })
    }

    fn free(&mut self, record: &Record<'_>, line: u64) -> Option<Allocation> {
        if record.size == 0 && self.empty > 0 {
            self.empty -= 1;
            return None;
        }
        if record.pointer == 0 {
            return None;
        }
        let found = residencies(record).find_map(|r| self.live[r as usize].remove(&record.pointer));
        let Some(allocation) = found else {
            self.summary.unknown_frees.add(line);
            return None;
        };
        if allocation.size != record.size {
            self.summary.mismatched_frees.add(line);
        }
        self.vacant.push(allocation.slot);
        Some(allocation)
    }

    fn stream(&mut self, handle: u64) -> Result<usize, Cause> {
        if let Some((recent, number)) = self.recent_stream
            && recent == handle
        {
            return Ok(number);
        }
        let next = self.streams.len();
        let number = *self.streams.entry(handle).or_insert(next);
        if number == MAX_STREAMS {
            return Err(Cause::TooManyStreams);
        }
        self.summary.streams = self.streams.len();
        self.recent_stream = Some((handle, number));
        Ok(number)
    }
}

/// Where to look for the block of a free, which need not repeat its residency.
fn residencies(free: &Record<'_>) -> impl Iterator<Item = Residency> + use<> {
    let stated = free.residency;
    (Residency::ALL.into_iter()).filter(move |&r| stated.is_none_or(|stated| stated == r))
}
