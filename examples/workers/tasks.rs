//! What a CPU task does, and the time that a worker spends on its memory.

use std::time::{Duration, Instant};

use crate::Outcome;

#[derive(Default)]
pub struct Ledger {
    pub tasks: u64,
    pub allocating: Duration,
    pub freeing: Duration,
    /// The longest that freeing one task's scratch took.
    pub slowest_free: Duration,
}

impl Ledger {
    pub fn allocate<R>(&mut self, allocate: impl FnOnce() -> R) -> R {
        let started = Instant::now();
        let memory = allocate();
        self.allocating += started.elapsed();
        memory
    }

    pub fn end_task(&mut self, freeing: Duration) {
        self.tasks += 1;
        self.freeing += freeing;
        self.slowest_free = self.slowest_free.max(freeing);
    }
}

/// The lengths of a task's two pieces of scratch, from 128 B to 2 MiB.
pub fn sizes(task: u64) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(task);
    (0..2).map(move |_| 2_f64.powf(4.0 + 14.0 * random.f64()) as usize)
}

/// Fills each piece with a series, and only then sums them, so that an overlap would show.
pub fn compute(task: u64, mut pieces: Vec<&mut [u64]>) -> Outcome<()> {
    for (step, piece) in (1..).zip(&mut pieces) {
        (0..).zip(piece.iter_mut()).for_each(|(i, value)| *value = task + step * i);
    }
    for (step, piece) in (1..).zip(&pieces) {
        let len = piece.len() as u64;
        if std::hint::black_box(piece).iter().sum::<u64>()
            != task * len + step * len * (len - 1) / 2
        {
            return Err(format!("task {task} found its scratch overwritten").into());
        }
    }
    Ok(())
}
