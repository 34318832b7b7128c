//! Runs rows on one backend, and prints a JSON line for each.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::json;

use crate::cold::cold;
use crate::entry::{Entry, Explicit};
use crate::machine::{Machine, Stream};
use crate::replay::replay;
use crate::rows::{Pattern, Row, Workload};
use crate::sequence::WIDE;
use crate::timing::Measurement;
use crate::workloads::{Setup, Streams, handoff, kernel, replace, upload};
use crate::{Result, scaling};

pub struct Runner<M: Machine> {
    machine: M,
    round: Duration,
    streams: Vec<Stream<M>>,
    /// Kept from row to row, since pinning gigabytes takes seconds.
    pinned: Explicit<M::Backend>,
    pub failures: usize,
}

impl<M: Machine> Runner<M> {
    pub fn new(machine: M, round: Duration) -> Result<Self> {
        let pinned = Explicit::empty(machine.backend())?;
        Ok(Self { machine, round, streams: Vec::new(), pinned, failures: 0 })
    }

    /// Times the row with its device memory from `E`. A failure is a result like any other.
    pub fn run<E: Entry<M::Backend>>(&mut self, row: &Row) -> io::Result<()> {
        let outcome = self.measure::<E>(&row.workload);
        if let Workload::Scratch(scratch) = row.workload {
            self.print(row, E::NAME, "none", outcome)?;
            self.print(row, "bumpalo", "none", scratch.bumpalo(self.round))
        } else {
            self.print(row, E::NAME, M::NAME, outcome)
        }
    }

    fn measure<E: Entry<M::Backend>>(&mut self, workload: &Workload) -> Result<Measurement> {
        let count = match *workload {
            Workload::Device(_, count)
            | Workload::Pinned(_, count)
            | Workload::Streams { count, .. } => count,
            Workload::Replay(ref trace) => trace.streams(),
            Workload::Cliff(_) => 2,
            Workload::Scratch(_) | Workload::Live { .. } | Workload::Cold(..) => 1,
        };
        while self.streams.len() < count {
            self.streams.push(self.machine.new_stream()?);
        }
        let setup =
            &Setup { machine: &self.machine, streams: &self.streams[..count], round: self.round };
        let empty = || E::empty(self.machine.backend());
        let limited = || Explicit::limited(self.machine.backend(), Some(1 << 30));
        match *workload {
            Workload::Device(pattern, _) => {
                let entry = empty()?;
                let allocate = |stream: &Stream<M>, size| entry.device(stream, size);
                match pattern {
                    Pattern::Replace(shape, sharing) => replace(setup, shape, sharing, allocate),
                    Pattern::Handoff => handoff(setup, allocate),
                    Pattern::AtLimit => {
                        let entry = limited()?;
                        replace(setup, WIDE, Streams::OnePerThread, |on, size| {
                            entry.device(on, size)
                        })
                    }
                    Pattern::Used => kernel(setup, &entry),
                }
            }
            Workload::Pinned(pattern, _) => {
                let entry = &self.pinned;
                let allocate = |_: &Stream<M>, size| entry.pinned(size);
                match pattern {
                    Pattern::Replace(shape, sharing) => replace(setup, shape, sharing, allocate),
                    Pattern::Handoff => handoff(setup, allocate),
                    Pattern::AtLimit => {
                        let entry = limited()?;
                        replace(setup, WIDE, Streams::OnePerThread, |_, size| entry.pinned(size))
                    }
                    Pattern::Used => upload(setup, entry),
                }
            }
            Workload::Replay(ref trace) => replay(setup, &empty()?, trace),
            Workload::Cold(phase, limit) => cold(setup, phase, limit),
            Workload::Cliff(cliff) => cliff.measure(setup),
            Workload::Scratch(scratch) => scratch.ours(self.round),
            Workload::Live { blocks, replaced } => {
                scaling::live(setup, &empty()?, blocks, replaced)
            }
            Workload::Streams { size, .. } => scaling::streams(setup, &empty()?, size),
        }
    }

    fn print(
        &mut self,
        row: &Row,
        allocator: &str,
        backend: &str,
        outcome: Result<Measurement>,
    ) -> io::Result<()> {
        self.failures += usize::from(outcome.is_err());
        let failed = |error: Box<_>| json!({ "failed": format!("{error}") });
        let mut line = outcome.map_or_else(failed, Measurement::into_json);
        line["row"] = json!(row.name);
        line["allocator"] = json!(allocator);
        line["backend"] = json!(backend);
        writeln!(io::stdout(), "{line}")
    }
}
