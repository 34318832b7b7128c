//! What the driver keeps for each thread.
//!
//! None of it has a destructor, since programs call the driver from their own threads' destructors.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use crate::status::{Failure, INVALID_VALUE};

pub const LEGACY: usize = 1;
pub const PER_THREAD: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl TryFrom<u32> for CaptureMode {
    type Error = Failure;

    fn try_from(mode: u32) -> Result<Self, Failure> {
        let modes = [Self::Global, Self::ThreadLocal, Self::Relaxed];
        Ok(*modes.get(mode as usize).ok_or(INVALID_VALUE)?)
    }
}

thread_local! {
    static CONTEXTS: ManuallyDrop<RefCell<Vec<usize>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    pub static CAPTURE_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
    /// The stream that a null handle means in the call under way.
    pub static NULL_STREAM: Cell<usize> = const { Cell::new(LEGACY) };
    /// Whether the thread is in a host function or in a user object's destructor.
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn id() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

pub fn current_context() -> Option<usize> {
    CONTEXTS.with(|stack| stack.borrow().last().copied())
}

pub fn push_context(context: usize) {
    CONTEXTS.with(|stack| stack.borrow_mut().push(context));
}

pub fn pop_context() -> Option<usize> {
    CONTEXTS.with(|stack| stack.borrow_mut().pop())
}

/// A function of the program's, with its argument.
#[derive(Clone, Copy)]
pub struct Callback(pub extern "C" fn(usize), pub usize);

impl Callback {
    pub fn call(self) {
        IN_CALLBACK.set(true);
        self.0(self.1);
        IN_CALLBACK.set(false);
    }
}
