//! What can go wrong with a bare address or handle.

pub(super) type Result<T> = std::result::Result<T, Error>;

/// A caller's mistake, or the pool's own failure.
#[derive(Debug, thiserror::Error)]
#[expect(clippy::exhaustive_enums, reason = "each caller must give every case a code")]
pub enum Error {
    /// The pool or the driver failed.
    #[error(transparent)]
    Pool(#[from] crate::error::Error),
    /// No live block starts at this address.
    #[error(
        "{0:#x} is not the start of a live block: it was not allocated here, or is freed already"
    )]
    UnknownPointer(usize),
    /// The block at this address is `"device"` or `"host"` memory, and was freed as the other.
    #[error("{0:#x} is {1} memory")]
    WrongKind(usize, &'static str),
    /// The stream is on the first device, and memory was asked of the second.
    #[error("the stream is on device {0}, not {1}")]
    WrongDevice(usize, usize),
    /// The stream belongs to a context that the program made itself.
    #[error("the stream does not belong to its device's primary context")]
    NotPrimary,
}
