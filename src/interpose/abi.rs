//! What crosses the driver's ABI.

use std::cell::Cell;
use std::ffi::c_uint;

use crate::backend::RawStream;
use crate::backend::cuda::Handle;
use crate::backend::lifetimes::Inside;
use crate::error::Result;

/// A `CUresult`.
pub(super) type Status = c_uint;
pub(super) const SUCCESS: Status = 0;

/// What a handler returns. `None` leaves the call to the driver.
pub(super) type Answer = Option<Status>;

pub(super) fn answer(outcome: Result<()>) -> Answer {
    Some(outcome.map_or_else(|error| error.status(), |()| SUCCESS))
}

/// The call that the program made.
pub(super) struct Call<F> {
    /// Makes it on the driver, with the same arguments.
    pub driver: F,
    /// The stream that a null handle means in this form of it.
    pub null_stream: Handle,
    /// Present while a handler runs, unless that gives it up.
    pub inside: Cell<Option<Inside>>,
}

impl<F: Fn() -> Status> Call<F> {
    pub(super) fn forward(&self) -> Status {
        (self.driver)()
    }

    /// Forwards the call, and if that succeeds, goes on with `step`.
    pub(super) fn then(&self, step: impl FnOnce()) -> Status {
        let status = self.forward();
        (status == SUCCESS).then(step);
        status
    }

    pub(super) fn stream(&self, handle: Handle) -> Handle {
        if handle == 0 { self.null_stream } else { handle }
    }
}

pub(super) fn is_default(stream: Handle) -> bool {
    stream <= RawStream::PER_THREAD
}

/// A pointer that the program has passed. It is null, or good for what `cuda.h` says of it: only an entry
/// point's caller makes one.
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

impl<T: Copy> Pointer<T> {
    pub(super) fn present(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }

    pub(super) fn get(self) -> Option<T> {
        // SAFETY: see the type.
        self.present().map(|it| unsafe { it.0.read_unaligned() })
    }

    pub(super) fn set(self, value: T) {
        // SAFETY: see the type.
        self.present().inspect(|it| unsafe { it.0.write_unaligned(value) });
    }

    /// # Safety
    ///
    /// The program has passed an array of `count`.
    pub(super) unsafe fn many(self, count: usize) -> impl Iterator<Item = T> {
        (0..self.present().map_or(0, |_| count))
            .filter_map(move |it| Self(self.0.wrapping_add(it)).get())
    }

    /// # Safety
    ///
    /// It points to a `U`.
    pub(super) unsafe fn cast<U>(self) -> Pointer<U> {
        Pointer(self.0.cast())
    }
}
