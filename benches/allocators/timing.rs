//! Rounds, barriers and percentiles. `../peers/timing.h` is its twin: change both or neither.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

pub const ROUNDS: usize = 5;
const ROUND_OPERATIONS: usize = 1_000_000;
const WARM_UP_OPERATIONS: usize = 80_000;
const SAMPLES_PER_THREAD: usize = 40_000;

/// A pass ends at whichever of the two comes first.
#[derive(Clone, Copy)]
pub struct Bound {
    operations: usize,
    time: Duration,
}

/// Wraps each operation of a pass.
pub trait Probe {
    fn time<T>(&mut self, operation: impl FnOnce() -> T) -> T;
}

/// The probe of a throughput pass: it reads no clock.
pub struct Untimed;

impl Probe for Untimed {
    #[inline(always)]
    fn time<T>(&mut self, operation: impl FnOnce() -> T) -> T {
        operation()
    }
}

/// The probe of the percentile pass.
pub struct Sampler {
    pub ns: Vec<u64>,
}

impl Sampler {
    pub fn new(capacity: usize) -> Self {
        // Written up front, so that no page fault falls in the pass.
        let mut ns = std::hint::black_box(vec![1; capacity]);
        ns.clear();
        Self { ns }
    }
}

impl Probe for Sampler {
    #[inline(always)]
    fn time<T>(&mut self, operation: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = operation();
        self.ns.push(start.elapsed().as_nanos() as u64);
        result
    }
}

/// Calls `operation` on `steps`, over and over, and returns how many times. The clock is read after
/// every 3% or so of the work: often enough for a slow allocator, and too seldom to tax a fast one.
pub fn repeat<S>(
    steps: &[S],
    bound: Bound,
    mut operation: impl FnMut(&S) -> Result<()>,
) -> Result<usize> {
    let deadline = Instant::now() + bound.time;
    let mut done = 0;
    loop {
        let rest = &steps[done % steps.len()..];
        let batch = (done / 32 + 4).min(rest.len()).min(bound.operations - done);
        for step in &rest[..batch] {
            operation(step)?;
        }
        done += batch;
        if done == bound.operations || Instant::now() >= deadline {
            return Ok(done);
        }
    }
}

/// The threads of one row. They spin: waking from a sleep would stagger their starts.
pub struct Team {
    threads: usize,
    arrivals: AtomicUsize,
    /// The first failure, which releases the waiting threads.
    cause: OnceLock<String>,
    /// Held for untimed work that would take far longer if the threads contended.
    pub turn: Mutex<()>,
}

impl Team {
    pub fn wait_until(&self, ready: impl Fn() -> bool) -> Result<()> {
        let mut spins = 0u64;
        while !ready() {
            if self.cause.get().is_some() {
                return Err("a thread failed".into());
            }
            spins += 1;
            if spins > 1000 {
                thread::yield_now();
            }
        }
        Ok(())
    }

    fn barrier(&self) -> Result<()> {
        let arrived = self.arrivals.fetch_add(1, Ordering::SeqCst);
        let everyone = (arrived / self.threads + 1) * self.threads;
        self.wait_until(|| self.arrivals.load(Ordering::SeqCst) >= everyone)
    }
}

pub struct Round {
    pub time: Duration,
    pub operations: usize,
}

/// What one thread measured.
pub struct Timings {
    pub rounds: Vec<Round>,
    pub samples: Vec<u64>,
}

/// One thread's work in a row.
pub trait Pass {
    /// Returns how many operations it made.
    fn run(&mut self, bound: Bound, probe: &mut impl Probe) -> Result<usize>;
}

/// The commonest pass: each step is one operation.
pub struct Each<'a, S, F>(pub &'a [S], pub F);

impl<S, F: FnMut(&S) -> Result<()>> Pass for Each<'_, S, F> {
    fn run(&mut self, bound: Bound, probe: &mut impl Probe) -> Result<usize> {
        repeat(self.0, bound, |step| probe.time(|| self.1(step)))
    }
}

pub fn time_passes(team: &Team, round: Duration, mut pass: impl Pass) -> Result<Timings> {
    let bound = |operations, time| Bound { operations, time };
    let mut sampler = Sampler::new(SAMPLES_PER_THREAD);
    let mut rounds = Vec::new();
    team.barrier()?;
    pass.run(bound(WARM_UP_OPERATIONS, 2 * round), &mut Untimed)?;
    for _ in 0..ROUNDS {
        team.barrier()?;
        let start = Instant::now();
        let operations = pass.run(bound(ROUND_OPERATIONS, round), &mut Untimed)?;
        let time = start.elapsed();
        rounds.push(Round { time, operations });
    }
    team.barrier()?;
    pass.run(bound(SAMPLES_PER_THREAD, 2 * round), &mut sampler)?;
    team.barrier()?;
    let samples = sampler.ns;
    Ok(Timings { rounds, samples })
}

/// Runs `work` on each of `threads` new threads, and returns the first failure, if there is one.
pub fn on_threads(
    threads: usize,
    work: impl Fn(&Team, usize) -> Result<Timings> + Sync,
) -> Result<Vec<Timings>> {
    let team = Team {
        threads,
        arrivals: AtomicUsize::new(0),
        cause: OnceLock::new(),
        turn: Mutex::new(()),
    };
    let attempt = |index| {
        // The others would otherwise wait at a barrier for ever.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&team, index)))
            .unwrap_or_else(|_| Err("a thread panicked".into()))
            .map_err(|error| team.cause.get_or_init(|| error.to_string()).clone())
    };
    thread::scope(|scope| {
        let running: Vec<_> =
            (0..threads).map(|index| scope.spawn(move || attempt(index))).collect();
        (running.into_iter())
            .map(|thread| Ok(thread.join().expect("panics were caught")?))
            .collect()
    })
}

pub struct Measurement {
    /// Each round's time per operation per thread, in ascending order.
    rounds: Vec<f64>,
    operations: usize,
    samples: Vec<u64>,
    checksum: u32,
    /// For a trace: its first pass, and the device memory that the allocator held after that.
    pub first_pass: Option<(Round, usize)>,
}

impl Measurement {
    /// A round's figure is all threads' time over all threads' operations, so that an unfair lock
    /// does not pass for a fast one.
    pub fn merge(threads: Vec<Timings>, checksum: u32) -> Self {
        let per_operation = |round: usize| {
            let all = || threads.iter().map(|thread| &thread.rounds[round]);
            let time: Duration = all().map(|round| round.time).sum();
            time.as_nanos() as f64 / all().map(|round| round.operations).sum::<usize>() as f64
        };
        let mut rounds: Vec<_> = (0..threads[0].rounds.len()).map(per_operation).collect();
        rounds.sort_by(f64::total_cmp);
        let every_round = threads.iter().flat_map(|thread| &thread.rounds);
        Self {
            rounds,
            operations: every_round.map(|round| round.operations).sum(),
            samples: threads.into_iter().flat_map(|t| t.samples).collect(),
            checksum,
            first_pass: None,
        }
    }

    /// For a row whose operations are few or slow, and all timed. Each fifth of them is a round.
    pub fn of_samples(Sampler { ns: samples }: Sampler) -> Self {
        let round = |part: &[u64]| Round {
            time: Duration::from_nanos(part.iter().sum()),
            operations: part.len(),
        };
        let rounds = samples.chunks(samples.len().div_ceil(ROUNDS)).map(round).collect();
        Self::merge(vec![Timings { rounds, samples }], 0)
    }

    pub fn into_json(mut self) -> serde_json::Value {
        serde_json::json!({
            "ns": self.rounds[self.rounds.len() / 2],
            "fastest_ns": self.rounds.first(),
            "slowest_ns": self.rounds.last(),
            "operations": self.operations,
            "samples": self.samples.len(),
            "p50_ns": percentile(&mut self.samples, 500),
            "p99_ns": percentile(&mut self.samples, 990),
            "p999_ns": percentile(&mut self.samples, 999),
            "max_ns": self.samples.iter().max(),
            "first_ns": self.first_pass.as_ref().map(|(pass, _)| pass.time.as_nanos() as f64 / pass.operations as f64),
            "held_bytes": self.first_pass.as_ref().map(|&(_, held)| held),
            "clock_ns": clock_overhead_ns(),
            "checksum": self.checksum,
        })
    }
}

fn percentile(samples: &mut [u64], per_mille: usize) -> u64 {
    *samples.select_nth_unstable(samples.len() * per_mille / 1000).1
}

/// What the percentile pass reports for an operation that does nothing.
fn clock_overhead_ns() -> u64 {
    let mut sampler = Sampler::new(1000);
    (0..1000).for_each(|_| sampler.time(|| ()));
    percentile(&mut sampler.ns, 500)
}
