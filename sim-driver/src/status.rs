//! How a call fails.

use std::ffi::CStr;

use stratapool::Error;

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub const $name: Status = Status($code);)*

        const TEXTS: &[(Status, &str, &CStr)] = &[
            (Status(0), "CUDA_SUCCESS\0", c"no error"),
            $(($name, concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
        ];
    };
}

/// A `CUresult`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Status(pub u32);

statuses! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"the driver has not been started";
    DEINITIALIZED = 4, c"the driver is shutting down";
    NO_DEVICE = 100, c"no device is visible";
    INVALID_DEVICE = 101, c"no device has this ordinal";
    INVALID_IMAGE = 200, c"the image is not PTX";
    INVALID_CONTEXT = 201, c"no context is current";
    PEER_ACCESS_UNSUPPORTED = 217, c"these devices cannot be peers";
    OPERATING_SYSTEM = 304, c"a call to the system failed";
    INVALID_HANDLE = 400, c"invalid handle";
    ILLEGAL_STATE = 401, c"the object is in the wrong state";
    NOT_FOUND = 500, c"no symbol has this name";
    NOT_READY = 600, c"the work has not finished";
    ILLEGAL_ADDRESS = 700, c"queued work used an illegal address";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is enabled already";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access is not enabled";
    CONTEXT_IS_DESTROYED = 709, c"the context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"part of the range is registered already";
    NOT_SUPPORTED = 801, c"the simulated driver cannot do this";
    SYSTEM_DRIVER_MISMATCH = 803, c"the library and the kernel module do not match";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"the call is not allowed during a capture";
    STREAM_CAPTURE_INVALIDATED = 901, c"the capture was invalidated";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture began on another stream";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would wait for a capturing one";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"the capture began on another thread";
}

impl Status {
    /// The name in `cuda.h`, and a description.
    pub fn texts(self) -> Option<[&'static CStr; 2]> {
        let &(_, name, text) = TEXTS.iter().find(|(status, ..)| *status == self)?;
        Some([CStr::from_bytes_with_nul(name.as_bytes()).ok()?, text])
    }
}

pub enum Failure {
    /// An answer that a correct program can get, or that no program can overlook.
    Status(Status),
    /// What no correct program does. It aborts the process, since a caller could ignore a status.
    Misuse(String),
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            // The machine gives this code for each misuse that it refuses.
            Error::Driver { code, .. } if Status(code) != INVALID_HANDLE => Status(code).into(),
            _ => Self::Misuse("the machine refused the call".into()),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(_: std::io::Error) -> Self {
        OPERATING_SYSTEM.into()
    }
}

/// Fails with `status` unless the condition holds.
pub fn require(holds: bool, status: Status) -> Result {
    if holds { Ok(()) } else { Err(status.into()) }
}

/// Fails as a misuse if the condition holds.
pub fn forbid(holds: bool, what: &str) -> Result {
    if holds { Err(Failure::Misuse(what.into())) } else { Ok(()) }
}

pub fn complain(what: impl std::fmt::Display) {
    eprintln!("sim-driver: {what}");
}
