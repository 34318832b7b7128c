//! The shape of an entry point.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::objects::run_destructors;
use crate::status::{Failure, INVALID_VALUE, Result, Status, complain, require};
use crate::thread::NULL_STREAM;

/// Whether a misuse gives a status, in place of an abort.
pub static TOLERATES_MISUSE: AtomicBool = AtomicBool::new(false);

/// An entry point's name and address.
pub type Entry = (&'static str, *const c_void);

/// Exports functions whose bodies give a [`Result`], and lists them in `ENTRIES`.
///
/// `fn name | name_ptsz(..)` also exports the form in which a null stream is the per-thread one.
macro_rules! entry_points {
    ($($(#[$note:meta])* fn $name:ident $(| $per_thread:ident)? ($($list:tt)*) $body:block)*) => {
        $(entry_points!(@forms [$(#[$note])*] $name $($per_thread)?, ($($list)*) $body);)*

        pub const ENTRIES: &[$crate::abi::Entry] = &[$(
            (stringify!($name), $name as _),
            $((stringify!($per_thread), $per_thread as _),)?
        )*];
    };
    (@forms $notes:tt $name:ident $($per_thread:ident)?, $arguments:tt $body:block) => {
        entry_points!(@export $notes $name, LEGACY, $arguments $body);
        $(entry_points!(@export $notes $per_thread, PER_THREAD, $arguments $body);)?
    };
    (
        @export [$(#[$note:meta])*] $name:ident, $null_stream:ident,
        ($($argument:ident: $kind:ty),* $(,)?) $body:block
    ) => {
        $(#[$note])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $crate::status::Status {
            $crate::abi::enter(stringify!($name), $crate::thread::$null_stream, || $body)
        }
    };
}

pub(crate) use entry_points;

pub fn enter(name: &str, null_stream: usize, body: impl FnOnce() -> Result) -> Status {
    NULL_STREAM.set(null_stream);
    let status = match body() {
        Ok(()) => Status(0),
        Err(Failure::Status(status)) => status,
        Err(Failure::Misuse(what)) => {
            complain(format_args!("misuse in {name}: {what}"));
            if !TOLERATES_MISUSE.load(Relaxed) {
                std::process::abort()
            }
            INVALID_VALUE
        }
    };
    run_destructors();
    status
}

/// A pointer that the program passes for a result.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Result {
        self.0.ok_or(INVALID_VALUE)?.write(value);
        Ok(())
    }

    /// For a result that the program may decline with a null pointer.
    pub fn offer(self, value: T) {
        _ = self.set(value);
    }

    pub fn is_null(&self) -> bool {
        self.0.is_none()
    }
}

impl Out<'_, usize> {
    /// For the address of an allocation, which is 0 if that has failed.
    pub fn set_or_zero(self, address: Result<usize>) -> Result {
        self.set(*address.as_ref().unwrap_or(&0))?;
        address.map(drop)
    }
}

/// A C string that the program passes.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&str> {
        require(!self.0.is_null(), INVALID_VALUE)?;
        // SAFETY: only a caller of an entry point makes this type, and it passes a C string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| INVALID_VALUE)?)
    }
}
