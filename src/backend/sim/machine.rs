//! The simulated machine as threads share it: its lock, the host's waits, and injected faults.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Mark, Position, State};
use crate::backend::Call;
use crate::error::{Error, Result, code};
use crate::process::ForkEpoch;
use crate::sync::unmodelled::{AtomicU32, Condvar, Mutex, MutexGuard, RwLock};

/// A host that waits this long for a held stream is taken to be deadlocked.
const DEADLOCK: Duration = Duration::from_secs(60);

type Hook = dyn Fn(Call) -> Result<(), SimFault> + Send + Sync;

/// How a simulated call can be made to fail: see [`Sim::intercept`](super::Sim::intercept).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimFault {
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    OutOfMemory,
    /// `CUDA_ERROR_INVALID_VALUE`.
    InvalidValue,
    /// `CUDA_ERROR_ILLEGAL_ADDRESS`, which a real context returns from every call after a kernel's fault.
    IllegalAddress,
}

impl SimFault {
    pub(super) fn code(self) -> u32 {
        match self {
            Self::OutOfMemory => code::OUT_OF_MEMORY,
            Self::InvalidValue => code::INVALID_VALUE,
            Self::IllegalAddress => code::ILLEGAL_ADDRESS,
        }
    }
}

pub(super) struct Machine {
    state: Mutex<State>,
    pub gate_opened: Condvar,
    pub hook: RwLock<Option<Arc<Hook>>>,
    /// How many captures are under way, for the check on the fast path.
    pub captures: AtomicU32,
    pub fork_epoch: ForkEpoch,
}

impl Machine {
    pub(super) fn new(capacity: usize) -> Self {
        let state = Mutex::new(State::new(capacity));
        let (gate_opened, hook, captures) = Default::default();
        Self { state, gate_opened, hook, captures, fork_epoch: ForkEpoch::now() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs the work before a position, as far as no gate stops it.
    pub(super) fn expedite(&self, position: Position) {
        let mut state = self.lock();
        state.advance(position, true);
        Self::unlock(state);
    }

    pub(super) fn wait_for(&self, mark: Mark) -> Result<()> {
        match mark {
            Mark::Blank => Ok(()),
            Mark::At(position) => self.finish(position),
            Mark::Captured(capture, _) => {
                Err(self.lock().break_capture(capture, "the host waited for it"))
            }
        }
    }

    /// Runs the work before a position, waiting at gates.
    fn finish(&self, position: Position) -> Result<()> {
        let deadline = Instant::now() + DEADLOCK;
        let mut state = self.lock();
        while !state.advance(position, true) {
            if Instant::now() >= deadline {
                state.table().misuse("the host waited for a stream that stayed held".into());
                return Err(Error::Driver { call: "waiting", code: code::TIMEOUT });
            }
            state = self.gate_opened.wait_for(state, deadline - Instant::now());
        }
        Self::unlock(state);
        self.lock().release_graphs();
        Ok(())
    }

    pub(super) fn finish_all(&self) -> Result<()> {
        let ends = self.lock().ends(|_| true);
        ends.into_iter().try_for_each(|end| self.finish(end))
    }

    fn unlock(mut state: MutexGuard<State>) {
        let spent = state.take_spent();
        drop(state);
        drop(spent);
    }
}

/// A device's context is its ordinal, off the address of its machine.
pub(super) fn context_of(machine: &Arc<Machine>, ordinal: usize) -> usize {
    ordinal << 48 | if cfg!(loom) { 1 } else { Arc::as_ptr(machine).addr() }
}
