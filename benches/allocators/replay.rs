//! Warm replay of a trace. `../peers/replay.h` is its twin.

use std::fmt::Write;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use stratapool::{DeviceBuffer, HostBuffer, PinnedBuffer};

use crate::Result;
use crate::entry::Entry;
use crate::machine::Machine;
use crate::sequence::mix;
use crate::timing::{Measurement, Probe, ROUNDS, Round, Sampler, Timings, Untimed};
use crate::trace::{self, Residency};
use crate::workloads::Setup;

struct Event {
    allocates: bool,
    residency: Residency,
    /// A free on a stream other than the one that allocated.
    abroad: bool,
    /// No two live blocks share one.
    slot: u32,
    stream: u32,
    size: usize,
}

impl Event {
    fn residency_letter(&self) -> char {
        match self.residency {
            Residency::Device => 'd',
            Residency::Pinned => 'p',
            Residency::Pageable => 'h',
        }
    }
}

pub struct Trace {
    events: Vec<Event>,
}

impl Trace {
    /// Blocks of no bytes are left out, since no allocator does anything for them.
    pub fn read(path: &Path) -> Result<Self> {
        let mut events = Vec::new();
        let visit = |event: trace::Event| -> Result<()> {
            let (allocates, allocation, stream) = match event {
                trace::Event::Allocate { allocation, .. } => (true, allocation, allocation.stream),
                trace::Event::Free { allocation, stream } => (false, allocation, stream),
            };
            if allocation.size > 0 {
                events.push(Event {
                    allocates,
                    residency: allocation.residency,
                    abroad: stream != allocation.stream,
                    slot: allocation.slot.try_into()?,
                    stream: stream.try_into()?,
                    size: allocation.size.try_into()?,
                });
            }
            Ok(())
        };
        (File::open(path).map_err(Into::into).and_then(|file| trace::read(file, visit)))
            .map_err(|error| format!("{}: {error}", path.display()))?;
        if events.iter().all(|event| event.allocates) {
            return Err(format!("{}: no block is ever freed", path.display()).into());
        }
        Ok(Self { events })
    }

    pub fn streams(&self) -> usize {
        self.events.iter().map(|event| event.stream as usize + 1).max().unwrap_or(0)
    }

    fn slots(&self) -> usize {
        self.events.iter().map(|event| event.slot as usize + 1).max().unwrap_or(0)
    }

    /// The form that the peers read: a line of `a|f d|p|h SLOT SIZE STREAM` for each event.
    pub fn export(&self) -> String {
        self.events.iter().fold(String::new(), |mut text, event| {
            let Event { slot, size, stream, .. } = event;
            let action = if event.allocates { 'a' } else { 'f' };
            _ = writeln!(text, "{action} {} {slot} {size} {stream}", event.residency_letter());
            text
        })
    }

    fn checksum(&self) -> u32 {
        let fields = |e: &Event| [e.residency_letter().into(), e.slot, e.size as u32, e.stream];
        self.events.iter().flat_map(fields).fold(0, mix)
    }
}

/// Each residency has slots of its own, so that a buffer is moved no more than in a program.
struct Replayer<'a, M: Machine, E> {
    setup: &'a Setup<'a, M>,
    entry: &'a E,
    device: Vec<Option<DeviceBuffer<u8, M::Backend>>>,
    pinned: Vec<Option<PinnedBuffer<u8, M::Backend>>>,
    pageable: Vec<Option<HostBuffer<u8>>>,
}

fn vacant<T>(slots: usize) -> Vec<Option<T>> {
    (0..slots).map(|_| None).collect()
}

impl<M: Machine, E: Entry<M::Backend>> Replayer<'_, M, E> {
    /// Whole replays, until together they have taken `time`.
    fn round(&mut self, trace: &Trace, time: Duration) -> Result<Round> {
        let mut sum = self.pass(trace, &mut Untimed)?;
        while sum.time < time {
            let Round { time, operations } = self.pass(trace, &mut Untimed)?;
            sum = Round { time: sum.time + time, operations: sum.operations + operations };
        }
        Ok(sum)
    }

    /// The blocks that the trace leaves live are freed off the clock.
    fn pass(&mut self, trace: &Trace, probe: &mut impl Probe) -> Result<Round> {
        let start = Instant::now();
        for event in &trace.events {
            probe.time(|| self.apply(event))?;
        }
        let time = start.elapsed();
        self.device.fill_with(|| None);
        self.pinned.fill_with(|| None);
        self.pageable.fill_with(|| None);
        self.setup.streams.iter().try_for_each(|stream| self.setup.machine.synchronize(stream))?;
        Ok(Round { time, operations: trace.events.iter().filter(|e| e.allocates).count() })
    }

    #[inline]
    fn apply(&mut self, event: &Event) -> Result<()> {
        let (slot, size) = (event.slot as usize, event.size);
        let stream = &self.setup.streams[event.stream as usize];
        match (event.residency, event.allocates) {
            (Residency::Device, true) => self.device[slot] = Some(self.entry.device(stream, size)?),
            (Residency::Pinned, true) => self.pinned[slot] = Some(self.entry.pinned(size)?),
            (Residency::Pageable, true) => self.pageable[slot] = Some(self.entry.pageable(size)?),
            (Residency::Device, false) => {
                if let (true, Some(buffer)) = (event.abroad, &self.device[slot]) {
                    buffer.record_stream(stream)?;
                }
                self.device[slot] = None;
            }
            (Residency::Pinned, false) => self.pinned[slot] = None,
            (Residency::Pageable, false) => self.pageable[slot] = None,
        }
        Ok(())
    }
}

pub fn replay<M: Machine>(
    setup: &Setup<M>,
    entry: &impl Entry<M::Backend>,
    trace: &Trace,
) -> Result<Measurement> {
    setup.machine.bind()?;
    let slots = trace.slots();
    let (device, pinned, pageable) = (vacant(slots), vacant(slots), vacant(slots));
    let mut replayer = Replayer { setup, entry, device, pinned, pageable };
    let before = setup.machine.bytes_in_use()?;
    let first_pass =
        (replayer.pass(trace, &mut Untimed)?, setup.machine.bytes_in_use()?.saturating_sub(before));
    replayer.round(trace, 2 * setup.round)?;
    let rounds = (0..ROUNDS).map(|_| replayer.round(trace, setup.round)).collect::<Result<_>>()?;

    let mut sampler = Sampler::new(trace.events.len());
    replayer.pass(trace, &mut sampler)?;
    let (mut allocated_in, mut samples) = (vec![0; slots], Vec::new());
    for (event, ns) in trace.events.iter().zip(sampler.ns) {
        if event.allocates {
            allocated_in[event.slot as usize] = ns;
        } else {
            samples.push(allocated_in[event.slot as usize] + ns);
        }
    }
    let mut measurement = Measurement::merge(vec![Timings { rounds, samples }], trace.checksum());
    measurement.first_pass = Some(first_pass);
    Ok(measurement)
}
