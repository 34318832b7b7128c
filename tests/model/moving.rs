//! Random programs whose buffers grow, shrink, sleep and overflow, against a copy of what each should hold.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use stratapool::prelude::*;
use stratapool::{Partition, SimStream};

const PAGE: usize = 2 << 20;
/// One byte in this many is written and checked.
const STRIDE: usize = PAGE / 4;
const DEVICE: Residency = Residency::Device { ordinal: 0 };
const OVERFLOW: Residency = Residency::Overflow { ordinal: 0 };

struct Held {
    buffer: DeviceBuffer<u8, Sim>,
    samples: Vec<u8>,
    partition: usize,
    is_growable: bool,
}

struct World {
    held: Vec<Held>,
    /// Each with whether it is asleep. The first never is.
    partitions: [(Partition<Sim>, bool); 3],
    streams: [Arc<SimStream>; 3],
    pool: Pool<Sim>,
    sim: Sim,
    /// How many pages the device has for the pool, if a refusal can be judged by that.
    pages: Option<usize>,
    wrong_bytes: Arc<AtomicUsize>,
}

pub fn run(setup: u8, steps: &[[u8; 4]]) {
    let (pages, is_checked) = (4 << (setup & 3), setup >= 224);
    let (is_limited, is_small) = (setup & 12 != 12, setup & 12 == 8);
    let sim = if is_small { Sim::with_memory(pages * PAGE) } else { Sim::new() };
    let builder =
        Pool::builder().checked(is_checked).overflow_limit(usize::from(setup & 16) * PAGE / 4);
    let builder =
        if is_limited && !is_small { builder.device_limit(pages * PAGE) } else { builder };
    let pool = builder.build(sim.clone()).unwrap();
    let mut world = World {
        held: Vec::new(),
        partitions: ["awake", "one", "two"].map(|name| (pool.partition(name), false)),
        streams: [sim.new_stream(), sim.new_stream(), sim.default_stream()],
        pages: (!is_checked).then_some(if is_limited { pages } else { usize::MAX }),
        wrong_bytes: Arc::default(),
        pool,
        sim,
    };
    for &step in steps {
        world.apply(step.map(usize::from));
        world.audit();
    }
    world.held.clear();
    world.sim.synchronize().unwrap();
    is_checked.then(|| world.pool.check().unwrap());
    (0..3).for_each(|partition| world.wake(partition));
    world.pool.trim().unwrap();
    world.audit();
    assert_eq!([DEVICE, OVERFLOW, Residency::Pinned].map(|it| world.sim.held_bytes(it)), [0; 3]);
}

impl World {
    fn apply(&mut self, [op, which, stream, size]: [usize; 4]) -> Option<()> {
        let len = if size < 128 { size * 97 } else { (size - 128) * PAGE / 32 + size % 2 };
        let (partition, stream) = (which % 3, self.streams[stream % 3].clone());
        let place = which.checked_rem(self.held.len());
        match op {
            0..50 => self.allocate(partition, &stream, (op < 25).then_some(len)),
            50..100 => self.resize(place?, len),
            100..140 => self.touch(place?, &stream, Some(size as u8 | 1)),
            140..180 => self.touch(place?, &stream, None),
            180..210 => drop(self.held.swap_remove(place?)),
            210..224 => self.sleep(1 + which % 2, op < 220),
            224..244 => self.wake(partition),
            244..252 => stream.synchronize().unwrap(),
            _ => _ = self.pool.trim().unwrap(),
        }
        Some(())
    }

    /// `None` if the call was rightly refused.
    fn judge<T>(&self, outcome: Result<T, Error>, partition: usize, new_pages: usize) -> Option<T> {
        match (outcome, self.partitions[partition].1) {
            (Ok(answer), false) => return Some(answer),
            (Err(Error::Asleep), true) => {}
            (Err(Error::OutOfMemory(refusal)), false) => {
                let taken = self.pages_touched(|held| held.buffer.residency() == DEVICE);
                assert!(
                    self.pages.is_none_or(|pages| taken + new_pages > pages),
                    "beside {taken}: {refusal}"
                );
            }
            (outcome, is_asleep) => panic!("{:?}, and asleep: {is_asleep}", outcome.map(drop)),
        }
        None
    }

    fn pages_touched(&self, is_counted: impl Fn(&Held) -> bool) -> usize {
        let blocks =
            self.held.iter().filter(|held| is_counted(held)).map(|held| held.buffer.allocation());
        let pages = blocks.filter(|it| it.reserved_bytes > 0).flat_map(|it| {
            it.address as usize / PAGE..(it.address as usize + it.reserved_bytes).div_ceil(PAGE)
        });
        pages.collect::<BTreeSet<_>>().len()
    }

    /// With no length, the buffer is growable.
    fn allocate(&mut self, partition: usize, stream: &Arc<SimStream>, len: Option<usize>) {
        let from = self.partitions[partition].0.device(stream);
        let outcome = len.map_or_else(|| from.growable(8 * PAGE), |len| from.zeros(len));
        if let Some(buffer) = self.judge(outcome, partition, len.unwrap_or(0).div_ceil(PAGE)) {
            let samples = vec![0; buffer.len().div_ceil(STRIDE)];
            self.held.push(Held { buffer, samples, partition, is_growable: len.is_none() });
        }
    }

    fn resize(&mut self, place: usize, len: usize) {
        let Held { buffer, partition, is_growable: true, .. } = &mut self.held[place] else {
            return;
        };
        let (address, partition) = (buffer.address(), *partition);
        let new_pages = len.div_ceil(PAGE).saturating_sub(buffer.len().div_ceil(PAGE));
        let outcome = buffer.resize(len);
        assert_eq!(buffer.address(), address);
        if self.judge(outcome, partition, new_pages).is_some() {
            self.held[place].samples.resize(len.div_ceil(STRIDE), 0);
        }
    }

    /// Queues a check of the buffer's samples, and then a write.
    fn touch(&mut self, place: usize, stream: &Arc<SimStream>, new: Option<u8>) {
        let Held { buffer, samples, partition, .. } = &self.held[place];
        // What has overflowed never sleeps.
        let partition = if buffer.residency() == OVERFLOW { &0 } else { partition };
        let on = if new.is_some() { buffer.on(stream) } else { buffer.read_on(stream) };
        let Some(start) =
            (!buffer.is_empty()).then(|| self.judge(on.address(), *partition, 0)).flatten()
        else {
            return;
        };
        let (expected, wrong_bytes) = (samples.clone(), self.wrong_bytes.clone());
        let kernel = move |memory: &mut stratapool::SimMemory| {
            for (address, &value) in (start..).step_by(STRIDE).zip(&expected) {
                let mut found = [0];
                memory.read(address, &mut found);
                wrong_bytes.fetch_add(usize::from(found != [value]), Relaxed);
                new.inspect(|&new| memory.fill(address, 1, new));
            }
        };
        // SAFETY: it touches only the buffer, on a stream that the pool has been told of.
        unsafe { stream.launch(kernel) }.unwrap();
        new.inspect(|&new| self.held[place].samples.fill(new));
    }

    fn sleep(&mut self, partition: usize, keeps_contents: bool) {
        let (part, is_asleep) = &mut self.partitions[partition];
        // SAFETY: zero is a valid byte.
        match if keeps_contents { part.sleep() } else { unsafe { part.discard() } } {
            Err(Error::OutOfMemory(refusal)) => {
                return assert_eq!(refusal.residency, Residency::Pinned);
            }
            outcome => outcome.unwrap(),
        }
        *is_asleep = true;
        assert_eq!(part.usage().reserved_bytes, 0);
        let is_lost = |it: &&mut Held| {
            !keeps_contents && it.partition == partition && it.buffer.residency() != OVERFLOW
        };
        self.held.iter_mut().filter(is_lost).for_each(|held| held.samples.fill(0));
    }

    fn wake(&mut self, partition: usize) {
        let was_asleep = std::mem::replace(&mut self.partitions[partition].1, false);
        let pages =
            self.pages_touched(|it| it.partition == partition && it.buffer.residency() != OVERFLOW);
        let is_awake = self.judge(self.partitions[partition].0.wake(), partition, pages).is_some();
        self.partitions[partition].1 = was_asleep && !is_awake;
    }

    fn audit(&self) {
        assert_eq!((self.wrong_bytes.load(Relaxed), self.sim.misuses()), (0, Vec::new()));
        stratapool::__validate(&self.pool);
        let stats = self.pool.stats();
        for (usage, residency) in
            [(stats.device, DEVICE), (stats.overflow, OVERFLOW), (stats.pinned, Residency::Pinned)]
        {
            let parts =
                usage.live_bytes + usage.padding_bytes + usage.pending_bytes + usage.cached_bytes;
            assert_eq!(
                [parts, self.sim.held_bytes(residency)],
                [usage.reserved_bytes; 2],
                "{residency}: {usage:?}"
            );
            assert!(usage.peak_reserved_bytes <= usage.limit_bytes.unwrap_or(usize::MAX));
            let here =
                self.held.iter().map(|held| &held.buffer).filter(|it| it.residency() == residency);
            assert!(
                residency == Residency::Pinned
                    || here.map(|it| it.len()).sum::<usize>() == usage.live_bytes
            );
        }
        for Held { buffer, partition, .. } in self.held.iter().filter(|it| !it.buffer.is_empty()) {
            let found = self.pool.locate(buffer.address() + buffer.len() as u64 - 1).unwrap();
            assert_eq!((found.address, found.residency), (buffer.address(), buffer.residency()));
            let is_asleep = matches!(found.residency, Residency::Asleep { .. });
            assert!(found.residency == OVERFLOW || is_asleep == self.partitions[*partition].1);
        }
    }
}
