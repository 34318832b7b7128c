//! The synthetic workloads, as `../README.md` defines them. `../peers/workloads.h` is its twin.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use stratapool::Error;

use crate::Result;
use crate::entry::Entry;
use crate::machine::{Machine, Stream};
use crate::sequence::{CHURN, PAIR, Shape, Step, checksum};
use crate::timing::{
    Bound, Each, Measurement, Pass, Probe, Team, Timings, on_threads, repeat, time_passes,
};

pub struct Setup<'a, M: Machine> {
    pub machine: &'a M,
    /// As many as the row needs: one for each thread, in the workloads of this file.
    pub streams: &'a [Stream<M>],
    pub round: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Streams {
    OnePerThread,
    Shared,
    PerThreadDefault,
}

/// Each step frees the block in one slot and allocates another in its place.
pub fn replace<M: Machine, T>(
    setup: &Setup<M>,
    shape: Shape,
    sharing: Streams,
    allocate: impl Fn(&Stream<M>, usize) -> Result<T, Error> + Sync,
) -> Result<Measurement> {
    let sequences = shape.draw(setup.streams.len());
    let threads = on_threads(sequences.len(), |team, thread| {
        setup.machine.bind()?;
        let steps = &sequences[thread];
        let stream = match sharing {
            Streams::OnePerThread => &setup.streams[thread],
            Streams::Shared => &setup.streams[0],
            Streams::PerThreadDefault => &setup.machine.per_thread_stream(),
        };
        let first = steps[..shape.slots as usize].iter().copied();
        replace_among(team, setup.round, first, steps, |size| allocate(stream, size))
    })?;
    Ok(Measurement::merge(threads, checksum(&sequences)))
}

/// Fills a slot for each of `first`, and then times `steps`.
pub fn replace_among<T>(
    team: &Team,
    round: Duration,
    first: impl Iterator<Item = Step>,
    steps: &[Step],
    allocate: impl Fn(usize) -> Result<T, Error>,
) -> Result<Timings> {
    let alone = team.turn.lock();
    let mut held: Vec<_> =
        first.map(|step| allocate(step.size as usize).map(Some)).collect::<Result<_, _>>()?;
    let mut replace = |step: &Step| {
        let slot = &mut held[step.slot as usize];
        *slot = None;
        *slot = Some(allocate(step.size as usize)?);
        Ok(())
    };
    // Every step runs once, however long that takes, so that a pool has done its growing.
    steps.iter().try_for_each(&mut replace)?;
    drop(alone);
    time_passes(team, round, Each(steps, replace))
}

/// Carries blocks to the freeing thread in batches, so that its own cost is next to nothing.
struct Mailbox<T> {
    full: AtomicBool,
    /// Never contended: `full` says whose turn it is.
    batch: Mutex<Vec<T>>,
}

impl<T> Mailbox<T> {
    const BATCH: usize = 64;

    /// Takes the contents of `batch`. An empty one ends the pass.
    fn send(&self, team: &Team, batch: &mut Vec<T>) -> Result<()> {
        self.exchange(team, batch, false)
    }

    fn receive(&self, team: &Team, empty: &mut Vec<T>) -> Result<()> {
        self.exchange(team, empty, true)
    }

    fn exchange(&self, team: &Team, batch: &mut Vec<T>, when_full: bool) -> Result<()> {
        team.wait_until(|| self.full.load(Ordering::Acquire) == when_full)?;
        std::mem::swap(&mut *self.batch.lock().expect("a swap cannot panic"), batch);
        self.full.store(!when_full, Ordering::Release);
        Ok(())
    }
}

/// One thread's end of a mailbox.
struct End<'a, T> {
    team: &'a Team,
    mailbox: &'a Mailbox<T>,
    batch: Vec<T>,
}

struct Producer<'a, T, F>(End<'a, T>, &'a [Step], F);

impl<T, F: Fn(usize) -> Result<T, Error>> Pass for Producer<'_, T, F> {
    fn run(&mut self, bound: Bound, probe: &mut impl Probe) -> Result<usize> {
        let Self(End { team, mailbox, batch }, steps, allocate) = self;
        let done = repeat(steps, bound, |step| {
            probe.time(|| allocate(step.size as usize).map(|block| batch.push(block)))?;
            if batch.len() == Mailbox::<T>::BATCH { mailbox.send(team, batch) } else { Ok(()) }
        })?;
        if !batch.is_empty() {
            mailbox.send(team, batch)?;
        }
        mailbox.send(team, batch).map(|()| done)
    }
}

struct Consumer<'a, T>(End<'a, T>);

impl<T> Pass for Consumer<'_, T> {
    fn run(&mut self, _: Bound, probe: &mut impl Probe) -> Result<usize> {
        let Self(End { team, mailbox, batch }) = self;
        let mut done = 0;
        loop {
            mailbox.receive(team, batch)?;
            if batch.is_empty() {
                return Ok(done);
            }
            done += batch.len();
            batch.drain(..).for_each(|block| probe.time(|| drop(block)));
        }
    }
}

/// Even threads allocate, and the odd thread after each frees, on the allocating stream.
pub fn handoff<M: Machine, T: Send>(
    setup: &Setup<M>,
    allocate: impl Fn(&Stream<M>, usize) -> Result<T, Error> + Sync,
) -> Result<Measurement> {
    let sequences = CHURN.draw(setup.streams.len() / 2);
    let empty = |_| CachePadded::new(Mailbox { full: false.into(), batch: Mutex::default() });
    let mailboxes: Vec<_> = sequences.iter().map(empty).collect();
    let threads = on_threads(2 * sequences.len(), |team, thread| {
        setup.machine.bind()?;
        let (stream, steps) = (&setup.streams[thread / 2], &sequences[thread / 2]);
        let end = End { team, mailbox: &mailboxes[thread / 2], batch: Vec::new() };
        if thread % 2 == 0 {
            time_passes(team, setup.round, Producer(end, steps, |size| allocate(stream, size)))
        } else {
            time_passes(team, setup.round, Consumer(end))
        }
    })?;
    let (mut threads, mut per_block) = (threads.into_iter(), Vec::new());
    while let (Some(allocating), Some(mut freeing)) = (threads.next(), threads.next()) {
        freeing.samples.iter_mut().zip(allocating.samples).for_each(|(sum, ns)| *sum += ns);
        per_block.push(freeing);
    }
    Ok(Measurement::merge(per_block, checksum(&sequences)))
}

/// A pass that queues work on a stream, and lasts until that work is done.
struct Queued<'a, M: Machine, P>(&'a M, &'a Stream<M>, P);

impl<M: Machine, P: Pass> Pass for Queued<'_, M, P> {
    fn run(&mut self, bound: Bound, probe: &mut impl Probe) -> Result<usize> {
        let Self(machine, stream, pass) = self;
        let done = pass.run(bound, probe)?;
        machine.synchronize(stream).map(|()| done)
    }
}

/// Allocate, launch a kernel that writes the block, free.
pub fn kernel<M: Machine>(setup: &Setup<M>, entry: &impl Entry<M::Backend>) -> Result<Measurement> {
    let sequences = PAIR.draw(setup.streams.len());
    let threads = on_threads(sequences.len(), |team, thread| {
        setup.machine.bind()?;
        let stream = &setup.streams[thread];
        let pass = Each(&sequences[thread], |step: &Step| {
            let block = entry.device(stream, step.size as usize)?;
            // SAFETY: the block has 4 KiB, and this is its home stream.
            unsafe { setup.machine.touch(stream, block.address()) }
        });
        time_passes(team, setup.round, Queued(setup.machine, stream, pass))
    })?;
    Ok(Measurement::merge(threads, checksum(&sequences)))
}

/// Allocate, write a byte on the CPU, queue a copy to the device, free.
pub fn upload<M: Machine>(setup: &Setup<M>, entry: &impl Entry<M::Backend>) -> Result<Measurement> {
    let sequences = PAIR.draw(setup.streams.len());
    let threads = on_threads(sequences.len(), |team, thread| {
        setup.machine.bind()?;
        let stream = &setup.streams[thread];
        let mut target = entry.device(stream, PAIR.largest as usize)?;
        let pass = Each(&sequences[thread], |step: &Step| {
            let mut block = entry.pinned(step.size as usize)?;
            block.write()?[0] = 1;
            Ok(target.upload(&block, stream)?)
        });
        time_passes(team, setup.round, Queued(setup.machine, stream, pass))
    })?;
    Ok(Measurement::merge(threads, checksum(&sequences)))
}
