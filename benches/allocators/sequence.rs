//! The sizes and slots that a thread draws. `../peers/sequence.h` is its twin: every result carries
//! a checksum of its steps, and `compare.py` refuses results whose checksums differ.

#[derive(Clone, Copy)]
pub struct Step {
    pub slot: u32,
    pub size: u32,
}

/// Sizes are log-uniform from `smallest` to `largest`, and slots uniform below `slots`.
#[derive(Clone, Copy)]
pub struct Shape {
    pub smallest: u32,
    pub largest: u32,
    pub slots: u32,
}

pub const PAIR: Shape = Shape { smallest: 4096, largest: 4096, slots: 1 };

pub const CHURN: Shape = Shape { smallest: 256, largest: 1 << 20, slots: 1000 };

/// About 70 MiB for each thread.
pub const WIDE: Shape = Shape { smallest: 256, largest: 16 << 20, slots: 48 };

/// The high half of Knuth's 64-bit linear congruential generator.
fn next_random(state: &mut u64) -> u32 {
    *state = (state.wrapping_mul(6364136223846793005)).wrapping_add(1442695040888963407);
    (*state >> 32) as u32
}

impl Shape {
    pub fn steps(self) -> impl Iterator<Item = Step> {
        let spread = f64::from(self.largest) / f64::from(self.smallest);
        let mut state = 1;
        std::iter::repeat_with(move || {
            let fraction = f64::from(next_random(&mut state)) / 4294967296.0;
            Step {
                size: (f64::from(self.smallest) * spread.powf(fraction)) as u32,
                slot: next_random(&mut state) % self.slots,
            }
        })
    }

    /// One sequence for each of `threads` threads.
    pub fn draw(self, threads: usize) -> Vec<Vec<Step>> {
        let length = if threads == 1 { 40_000 } else { 8_000 };
        let mut steps = self.steps();
        (0..threads).map(|_| steps.by_ref().take(length).collect()).collect()
    }
}

pub fn mix(checksum: u32, value: u32) -> u32 {
    (checksum ^ value).wrapping_mul(16777619).wrapping_add(1)
}

pub fn checksum(sequences: &[Vec<Step>]) -> u32 {
    (sequences.iter().flatten()).fold(0, |sum, step| mix(mix(sum, step.slot), step.size))
}
