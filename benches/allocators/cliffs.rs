//! The places where a call could become slow: beside a long one, in a full pool, or after many others.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use stratapool::prelude::*;

use crate::Result;
use crate::entry::{Entry, Explicit};
use crate::machine::Machine;
use crate::sequence::Shape;
use crate::timing::{Measurement, Probe, Sampler};
use crate::workloads::Setup;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// `../README.md` defines each. A number is that of the live blocks or the streams.
#[derive(Clone, Copy)]
pub enum Cliff {
    Bystander,
    Saw,
    Backlog,
    Refill(usize),
    Refusal(usize),
    Fallback(usize),
    NewStream(usize),
}

impl Cliff {
    pub fn all() -> impl Iterator<Item = (String, Self)> {
        let single =
            [("bystander", Self::Bystander), ("saw", Self::Saw), ("backlog", Self::Backlog)];
        let scaled = [
            ("refill", Self::Refill as fn(usize) -> Self, 300),
            ("refusal", Self::Refusal, 300),
            ("fallback", Self::Fallback, 512),
            ("new-stream", Self::NewStream, 100),
        ];
        let scaled = scaled.into_iter().flat_map(|(name, cliff, few)| {
            [few, 100 * few].map(|count| (format!("full/{name}/{count}"), cliff(count)))
        });
        single.into_iter().map(|(name, cliff)| (format!("worst/{name}"), cliff)).chain(scaled)
    }

    pub fn measure<M: Machine>(self, setup: &Setup<M>) -> Result<Measurement> {
        let pool = |limit| Explicit::limited(setup.machine.backend(), limit);
        let (stream, mut sampler) = (&setup.streams[0], Sampler::new(100_000));
        setup.machine.bind()?;
        match self {
            Self::Bystander => bystander(setup, &pool(None)?, &mut sampler)?,
            Self::Saw => saw(&pool(None)?, &mut sampler)?,
            Self::Backlog => {
                let entry = pool(None)?;
                let source = entry.pool().device(stream).zeros::<u8>(256)?;
                entry.pool().pinned().reserve(64 * MIB)?;
                for _ in 0..50_000 {
                    sampler.time(|| {
                        let mut result = entry.pinned(256)?;
                        source.download(&mut result, stream).and_then(|()| result.read().map(drop))
                    })?;
                }
            }
            Self::Refill(count) => {
                let entry = pool(Some(79 << 30))?;
                let mut held = repeat(count, || entry.device(stream, 2 * MIB))?;
                held.retain(|block| (block.address() as usize / (2 * MIB)).is_multiple_of(2));
                entry.pool().trim()?;
                repeat(count / 2, || sampler.time(|| entry.device(stream, 2 * MIB)))?;
            }
            Self::Refusal(count) => {
                let entry = pool(Some(256 * MIB))?;
                let _held = repeat(count, || entry.device(stream, 4 * KIB))?;
                for _ in 0..200 {
                    sampler
                        .time(|| entry.device(stream, 256 * MIB))
                        .err()
                        .ok_or("it was served")?;
                }
            }
            Self::Fallback(count) => {
                let entry = pool(Some(count * 4 * KIB))?;
                let _held = repeat(count, || entry.pinned(4 * KIB))?;
                let allocator = entry.pool().pinned().or_pageable();
                repeat(200, || sampler.time(|| allocator.zeros::<u8>(4 * KIB).map(drop)))?;
            }
            Self::NewStream(count) => {
                let (entry, mut kept) = (pool(None)?, Vec::new());
                let mut sizes = Shape { smallest: 1024, largest: 8 << 20, slots: 1 }.steps();
                for request in 0..2 * count {
                    let stream = setup.machine.new_stream()?;
                    let mut temporary =
                        || entry.device(&stream, sizes.next().map_or(0, |it| it.size as usize));
                    kept.push(sampler.time(|| {
                        repeat(4, &mut temporary).and_then(|_| entry.device(&stream, 256))
                    })?);
                    sampler.ns.truncate((request + 1).saturating_sub(count));
                }
            }
        }
        Ok(Measurement::of_samples(sampler))
    }
}

fn repeat<T>(count: usize, mut make: impl FnMut() -> Result<T, Error>) -> Result<Vec<T>, Error> {
    (0..count).map(|_| make()).collect()
}

fn bystander<M: Machine>(
    setup: &Setup<M>,
    entry: &Explicit<M::Backend>,
    sampler: &mut Sampler,
) -> Result<()> {
    let (is_over, mut kept) = (AtomicBool::new(false), vec![entry.device(&setup.streams[0], 256)?]);
    thread::scope(|scope| {
        let long = scope.spawn(|| {
            let cycle = || {
                entry
                    .device(&setup.streams[1], 32 << 30)
                    .map(drop)
                    .and_then(|()| entry.pool().trim())
            };
            let outcome = repeat(3, cycle);
            is_over.store(true, Ordering::Relaxed);
            outcome
        });
        while kept.len() < 10 || !is_over.load(Ordering::Relaxed) {
            kept.push(sampler.time(|| entry.device(&setup.streams[0], 512 * KIB))?);
            thread::sleep(Duration::from_micros(200));
        }
        Ok(long.join().expect("it does not panic").map(drop)?)
    })
}

fn saw<B: Backend>(entry: &Explicit<B>, sampler: &mut Sampler) -> Result<()> {
    const OPERATIONS: usize = 100_000;
    let mut held = [const { None }; 32];
    let steps = Shape { smallest: 1024, largest: 1088, slots: 32 }.steps().take(2 * OPERATIONS);
    for (number, step) in steps.enumerate() {
        if number == OPERATIONS {
            sampler.ns.clear();
        }
        let (slot, size) =
            (&mut held[step.slot as usize], (1 + number % 997) * 16 * step.size as usize);
        sampler.time(|| {
            *slot = None;
            entry.pinned(size).map(|block| *slot = Some(block))
        })?;
    }
    Ok(())
}
