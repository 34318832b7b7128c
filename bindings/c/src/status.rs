//! How failures and panics become a status and a text.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use stratapool::{__raw as raw, Error};

/// The outcome of a call. Later versions may add failures.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It worked.
    Ok = 0,
    /// The request does not fit under the limit or in the machine. The pool stays usable.
    OutOfMemory = 1,
    /// An argument cannot be used.
    InvalidArgument = 2,
    /// The pointer is not that of a live block: it was never allocated here, or is freed already.
    UnknownPointer = 3,
    /// The CUDA driver is not installed, or cannot start.
    NoDriver = 4,
    /// There is no device of this number.
    NoDevice = 5,
    /// A call into the driver failed.
    Driver = 6,
    /// A setting, or a `STRATAPOOL_*` environment variable, has a value that cannot be used.
    Config = 7,
    /// The device or the driver cannot do what was asked.
    Unsupported = 8,
    /// The process is a fork of the one that began to use the library.
    Forked = 9,
    /// The process has begun to exit.
    Exiting = 10,
    /// A bug in stratapool.
    Internal = 11,
    /// The block's or the request's partition is asleep.
    Asleep = 12,
}

pub(crate) struct Failure(Status, String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn new(status: Status, text: impl Into<String>) -> Self {
        Self(status, text.into())
    }

    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(Status::InvalidArgument, text)
    }
}

impl From<raw::Error> for Failure {
    #[cold]
    fn from(error: raw::Error) -> Self {
        let status = match &error {
            raw::Error::UnknownPointer(_) => Status::UnknownPointer,
            raw::Error::WrongKind(_, kind) => {
                return Self::invalid(format!("{error}: use stratapool_free_{kind}"));
            }
            raw::Error::WrongDevice(..) | raw::Error::NotPrimary => Status::InvalidArgument,
            raw::Error::Pool(error) => match error {
                Error::OutOfMemory(_) => Status::OutOfMemory,
                Error::LengthOverflow { .. } | Error::WrongContext => Status::InvalidArgument,
                Error::NoDriver(_) => Status::NoDriver,
                Error::NoDevice { .. } => Status::NoDevice,
                Error::Driver { .. } => Status::Driver,
                Error::Config(_) => Status::Config,
                Error::Unsupported(_) => Status::Unsupported,
                Error::Asleep => Status::Asleep,
                Error::Forked => Status::Forked,
                Error::Exiting => Status::Exiting,
                _ => Status::Internal,
            },
        };
        Self(status, error.to_string())
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs the body of an exported function.
#[inline]
pub(crate) fn boundary(body: impl FnOnce() -> Result<()>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(failure)) => remember(failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            remember(Failure::new(Status::Internal, format!("internal error: {text}")))
        }
    }
}

#[cold]
fn remember(Failure(status, text): Failure) -> Status {
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    // A thread that is ending may have lost its storage already.
    _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

pub(crate) fn last_error() -> *const c_char {
    let ending = c"the text is gone, since the thread is ending";
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(ending.as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_text() {
        assert!(boundary(|| panic!("lost\0block {}", std::hint::black_box(7))) == Status::Internal);
        assert!(boundary(|| Ok(())) == Status::Ok);
        // SAFETY: the text lasts until this thread's next failure.
        assert_eq!(unsafe { CStr::from_ptr(last_error()) }, c"internal error: lost block 7");
    }
}
