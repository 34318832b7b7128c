//! Scratch memory that lasts for one scope of one worker.

mod cpu;
mod gpu;

use std::marker::PhantomData;

pub use cpu::{CpuScope, CpuWorker};
pub use gpu::{GpuScope, GpuWorker};

/// Keeps a scope's lifetime from varying, so that an inner scope cannot be swapped for an outer one.
/// It also keeps the scope on its thread.
type Brand<'s> = PhantomData<*mut &'s ()>;

/// Runs a scope's rewind when it ends, by return or by panic.
struct OnExit<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnExit<F> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0();
    }
}
