//! The threads that copy between pageable memory and staging.
//!
//! To start one costs as much as copying a megabyte, so a pool keeps them, asleep, until it ends.

use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::{Rows, Shape};
use crate::sync::unmodelled::{Mutex, OnceLock};

/// This many keep the bus busy, and more get in each other's way.
const MAX_HELPERS: usize = 8;
/// Within a copy the next message comes sooner than this, and to sleep and be woken would cost more.
const STAY_AWAKE: Duration = Duration::from_micros(300);

/// A copy between two places in host memory.
#[derive(Clone, Copy)]
pub(super) struct HostCopy {
    pub to: Rows,
    pub from: Rows,
    pub shape: Shape,
    /// The destination is too large to stay in the caches, so it need not be read into them first.
    pub bypasses_caches: bool,
}

/// A pool's idle helpers. Each ends when it is dropped.
#[derive(Default)]
pub(super) struct CopyThreads(Mutex<Vec<Helper>>);

struct Helper {
    jobs: Sender<HostCopy>,
    done: Receiver<()>,
    unfinished: usize,
}

/// Helpers that take one copy's jobs in turn. With none, the caller does them. Its drop waits for them.
pub(super) struct Team<'a> {
    helpers: Vec<Helper>,
    home: &'a CopyThreads,
}

impl CopyThreads {
    /// How many can work at once. The caller spins while it waits, so it needs a core to itself.
    pub(super) fn most() -> usize {
        static CORES: OnceLock<usize> = OnceLock::new();
        let cores = *CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from));
        (cores - 1).min(MAX_HELPERS)
    }

    /// `count` helpers, or as many as can be started.
    pub(super) fn gather(&self, count: usize) -> Team<'_> {
        let next = |_| {
            let idle = self.0.lock().pop();
            idle.or_else(Helper::start)
        };
        Team { helpers: (0..count).map_while(next).collect(), home: self }
    }
}

impl Helper {
    fn start() -> Option<Self> {
        let ((jobs, inbox), (outbox, done)) = (channel::<HostCopy>(), channel());
        let work = move || {
            while let Some(job) = receive(&inbox) {
                // SAFETY: whoever began the job vouched for it.
                unsafe { job.run() };
                _ = outbox.send(());
            }
        };
        thread::Builder::new().name("stratapool-copy".into()).spawn(work).ok()?;
        Some(Self { jobs, done, unfinished: 0 })
    }

    fn finish(&mut self) {
        receive(&self.done).expect("a helper runs until it is dropped");
        self.unfinished -= 1;
    }
}

impl Team<'_> {
    /// # Safety
    ///
    /// Until the job is finished or the team drops, nobody else writes its source or uses its
    /// destination, and the team is not forgotten.
    pub(super) unsafe fn begin(&mut self, number: usize, job: HostCopy) {
        // SAFETY: the caller vouches for the job.
        let Some(helper) = self.in_turn(number) else { return unsafe { job.run() } };
        helper.jobs.send(job).expect("a helper runs until it is dropped");
        helper.unfinished += 1;
    }

    /// Jobs are finished in the order in which they began.
    pub(super) fn finish(&mut self, number: usize) {
        self.in_turn(number).into_iter().for_each(Helper::finish);
    }

    fn in_turn(&mut self, number: usize) -> Option<&mut Helper> {
        number.checked_rem(self.helpers.len()).map(|turn| &mut self.helpers[turn])
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        for helper in &mut self.helpers {
            (0..helper.unfinished).for_each(|_| helper.finish());
        }
        let mut idle = self.home.0.lock();
        idle.append(&mut self.helpers);
        idle.truncate(MAX_HELPERS);
    }
}

fn receive<T>(from: &Receiver<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < STAY_AWAKE {
        match from.try_recv() {
            Err(TryRecvError::Empty) => thread::yield_now(),
            outcome => return outcome.ok(),
        }
    }
    from.recv().ok()
}

impl HostCopy {
    /// # Safety
    ///
    /// Nobody else writes the source or uses the destination.
    unsafe fn run(self) {
        for (to, from) in self.shape.pairs(self.to, self.from) {
            let to = std::ptr::with_exposed_provenance_mut::<u8>(to);
            let from = std::ptr::with_exposed_provenance::<u8>(from);
            // SAFETY: the caller vouches for the rows.
            unsafe {
                match self.bypasses_caches {
                    #[cfg(all(target_arch = "x86_64", not(miri)))]
                    true => copy_past_caches(to, from, self.shape.width),
                    _ => to.copy_from_nonoverlapping(from, self.shape.width),
                }
            }
        }
    }
}

/// `memcpy` does this only for far more than one job's bytes.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(all(target_arch = "x86_64", not(miri)))]
unsafe fn copy_past_caches(to: *mut u8, from: *const u8, len: usize) {
    const LINE: usize = 64;
    let head = to.align_offset(LINE).min(len);
    let tail = len - (len - head) % LINE;
    for at in (head..tail).step_by(LINE) {
        // SAFETY: the line is in both ranges, and aligned in the destination. It is assembly because the
        // values may have padding, which Rust may not load as integers.
        unsafe {
            std::arch::asm!(
                "movdqu {a}, [{from}]", "movdqu {b}, [{from} + 16]",
                "movdqu {c}, [{from} + 32]", "movdqu {d}, [{from} + 48]",
                "movntdq [{to}], {a}", "movntdq [{to} + 16], {b}",
                "movntdq [{to} + 32], {c}", "movntdq [{to} + 48], {d}",
                from = in(reg) from.add(at), to = in(reg) to.add(at),
                a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                options(nostack, preserves_flags),
            );
        }
    }
    // SAFETY: the ends are in both ranges. The fence orders the stores above before anything later.
    unsafe {
        std::arch::x86_64::_mm_sfence();
        to.copy_from_nonoverlapping(from, head);
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn any_team_copies_rows_of_any_alignment_and_is_done_when_dropped() {
        let (helpers, from): (CopyThreads, Vec<u8>) =
            (CopyThreads::default(), (0..=255).cycle().take(600).collect());
        for (count, bypasses_caches) in [(0, true), (3, true), (2, false)] {
            let widths = [1, 63, 64, 65, 200, 257];
            let mut copies = widths.map(|_| vec![0; 700]);
            let mut team = helpers.gather(count);
            for (number, (copy, width)) in copies.iter_mut().zip(widths).enumerate() {
                let to =
                    Rows { address: copy.as_mut_ptr().expose_provenance() + number, pitch: 333 };
                let from = Rows { address: from.as_ptr().expose_provenance(), pitch: 300 };
                let shape = Shape { width, height: 2 };
                // SAFETY: both sides have the rows, and are left alone until the team drops.
                unsafe { team.begin(number, HostCopy { to, from, shape, bypasses_caches }) };
            }
            drop(team);
            for (number, (copy, width)) in copies.iter().zip(widths).enumerate() {
                let mut expected = vec![0; 700];
                expected[number..][..width].copy_from_slice(&from[..width]);
                expected[number + 333..][..width].copy_from_slice(&from[300..][..width]);
                assert_eq!(*copy, expected);
            }
        }
        assert_eq!(helpers.0.lock().len(), 3, "later teams reuse the first's threads");
    }
}
