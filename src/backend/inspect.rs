//! Checked mode's work on one block. `kernels/check.cu` does the same on a GPU.

use super::RawStream;
use crate::error::Result;

const GUARD: u8 = 0xFB;
/// A NaN in every floating-point format, so a read of freed memory shows in the results.
const POISON: u8 = 0xFF;

/// A block and its guards. The kernel has the same layout.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Job {
    pub address: usize,
    pub len: usize,
    /// The sizes of the guards.
    pub front: usize,
    pub back: usize,
    /// Stands for the owner and the tag, which a finding may outlive the block to name.
    pub holder: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Step {
    /// Writes the guards.
    Paint,
    VerifyGuards,
    /// Verifies the guards, and poisons the block.
    Retire,
    /// Verifies the guards and the poison.
    VerifyPoison,
}

/// Bytes of one guard, or of the poison, that had changed. They have been mended.
pub(crate) struct Finding {
    pub job: Job,
    /// The lowest address among them.
    pub first: usize,
    pub count: usize,
}

/// Runs jobs on one device's memory.
pub(crate) trait Inspector: Send + Sync {
    /// Queues a step on `stream`, or with none runs it now, apart from every stream of the program.
    ///
    /// # Safety
    ///
    /// The job's block and guards stay mapped, and are nobody else's, until the step has run.
    unsafe fn run(&self, stream: Option<RawStream>, job: Job, step: Step) -> Result<()>;
    /// Whether a stream that is not capturing has run all its work.
    fn is_idle(&self, stream: RawStream) -> bool;
    /// How many steps are queued. It makes no driver call, like `collect`.
    fn backlog(&self) -> u64;
    /// The findings since the last call.
    fn collect(&self) -> Vec<Finding>;
}

/// Memory as a job sees it.
pub(crate) trait Bytes {
    fn read(&mut self, address: usize, into: &mut [u8]);
    fn fill(&mut self, address: usize, len: usize, value: u8);
}

impl Job {
    pub(crate) fn run(self, step: Step, memory: &mut impl Bytes) -> Vec<Finding> {
        let front = (self.address - self.front, self.front, GUARD);
        let back = (self.address + self.len, self.back, GUARD);
        let body = (self.address, self.len, POISON);
        let (verified, filled): (&[_], &[_]) = match step {
            Step::Paint => (&[], &[front, back]),
            Step::VerifyGuards => (&[front, back], &[]),
            Step::Retire => (&[front, back], &[body]),
            Step::VerifyPoison => (&[front, body, back], &[]),
        };
        let findings = verified.iter().filter_map(|&span| self.verify(span, memory)).collect();
        filled.iter().for_each(|&(start, len, value)| memory.fill(start, len, value));
        findings
    }

    fn verify(self, span: (usize, usize, u8), memory: &mut impl Bytes) -> Option<Finding> {
        const PIECE: usize = 4096;
        let (start, len, value) = span;
        let (mut seen, expected) = ([0; PIECE], [value; PIECE]);
        let mut finding = None;
        for at in (start..start + len).step_by(PIECE) {
            let seen = &mut seen[..PIECE.min(start + len - at)];
            memory.read(at, seen);
            if *seen != expected[..seen.len()] {
                for (first, _) in (at..).zip(&*seen).filter(|&(_, &byte)| byte != value) {
                    finding.get_or_insert(Finding { job: self, first, count: 0 }).count += 1;
                }
                memory.fill(at, seen.len(), value);
            }
        }
        finding
    }

    /// # Safety
    ///
    /// The block and its guards are host memory, and nobody else uses the parts that `step` does.
    pub(crate) unsafe fn run_on_host(self, step: Step) -> Vec<Finding> {
        struct Host;

        impl Bytes for Host {
            fn read(&mut self, address: usize, into: &mut [u8]) {
                let from = std::ptr::with_exposed_provenance(address);
                // SAFETY: only `run_on_host` can name this type, and its caller vouches for the range.
                unsafe { into.as_mut_ptr().copy_from_nonoverlapping(from, into.len()) }
            }

            fn fill(&mut self, address: usize, len: usize, value: u8) {
                let to = std::ptr::with_exposed_provenance_mut::<u8>(address);
                // SAFETY: as above.
                unsafe { to.write_bytes(value, len) }
            }
        }
        self.run(step, &mut Host)
    }
}
