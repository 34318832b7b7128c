//! The crate's one error type.

use std::fmt;

use bytesize::ByteSize;

use crate::residency::Residency;
use crate::stats::{Damage, Headroom, Share, Usage};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The pool stays usable after any of these, as far as its context does.
///
/// It converts into cudarc's `DriverError`, so `?` works in functions that return that.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit under the limit or in the machine.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// The request's size in bytes exceeds `isize::MAX`.
    #[error("length overflow: {len} elements of {element_size} B do not fit in an address space")]
    #[non_exhaustive]
    LengthOverflow {
        /// The number of elements asked for.
        len: usize,
        /// The size of each.
        element_size: usize,
    },
    /// The alignment is not a power of two, or is above 2 MiB.
    #[error("bad alignment {0}: it must be a power of two, at most 2 MiB")]
    BadAlignment(usize),
    /// The two sides of a copy differ in length.
    #[error("length mismatch: the source has {from} elements and the destination {to}")]
    #[non_exhaustive]
    LengthMismatch {
        /// The source's length.
        from: usize,
        /// The destination's length.
        to: usize,
    },
    /// The two sides of a copy of rows do not fit each other. The text has the figures.
    #[error("shape mismatch: {0}")]
    Shape(Box<str>),
    /// This allocator or backend cannot do what was asked.
    #[error("unsupported: {0}")]
    Unsupported(&'static str),
    /// The stream belongs to another context or backend than the pool.
    #[error("the stream belongs to another context than the pool")]
    WrongContext,
    /// The CUDA driver is not installed, or cannot start.
    #[error("no CUDA driver: {0}")]
    NoDriver(Box<str>),
    /// The driver has no device of this ordinal.
    #[error("no CUDA device {ordinal}: the driver sees {count}")]
    #[non_exhaustive]
    NoDevice {
        /// The device asked for.
        ordinal: usize,
        /// How many there are.
        count: usize,
    },
    /// A call into the driver failed.
    #[error("{call} failed: {} (CUDA error {code})", code::meaning(*code))]
    #[non_exhaustive]
    Driver {
        /// The call's name.
        call: &'static str,
        /// The driver's `CUresult`.
        code: u32,
    },
    /// A size or a setting cannot be used. The text names it and says why.
    #[error("{0}")]
    Config(Box<str>),
    /// [`Pool::check`](crate::Pool::check) found writes where there should be none.
    #[error("{}", .0.iter().map(Damage::to_string).collect::<Vec<_>>().join("; "))]
    Damaged(Box<[Damage]>),
    /// The buffer's or the request's partition is [asleep](crate::Partition::sleep).
    #[error("the partition is asleep: wake it first")]
    Asleep,
    /// The pool was inherited through `fork`.
    #[error("this process is a fork of the one that made the pool, and cannot use it or CUDA")]
    Forked,
    /// The process has begun to exit, so the driver may be gone.
    #[error("the process is exiting, so the driver can no longer be called")]
    Exiting,
}

impl Error {
    /// Has a refusal name the size that the program asked for, and not the pool on its behalf.
    pub(crate) fn for_request_of(mut self, bytes: usize) -> Self {
        if let Self::OutOfMemory(figures) = &mut self {
            figures.requested_bytes = bytes;
        }
        self
    }

    /// Whether the driver refused memory that it might grant once some is returned.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Driver { code: code::OUT_OF_MEMORY, .. })
    }

    /// The nearest `CUresult`.
    pub(crate) fn status(&self) -> u32 {
        match self {
            Self::OutOfMemory(_) => code::OUT_OF_MEMORY,
            Self::LengthOverflow { .. }
            | Self::BadAlignment(_)
            | Self::LengthMismatch { .. }
            | Self::Shape(_)
            | Self::Asleep
            | Self::Config(_) => code::INVALID_VALUE,
            Self::Unsupported(_) => code::NOT_SUPPORTED,
            Self::Damaged(_) => code::ILLEGAL_ADDRESS,
            Self::WrongContext => code::INVALID_CONTEXT,
            Self::NoDriver(_) | Self::Forked => code::NOT_INITIALIZED,
            Self::NoDevice { .. } => code::INVALID_DEVICE,
            Self::Exiting => code::DEINITIALIZED,
            Self::Driver { code, .. } => *code,
        }
    }
}

/// The figures behind [`Error::OutOfMemory`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The kind of memory that ran out.
    pub residency: Residency,
    /// The size of the request that failed.
    pub requested_bytes: usize,
    /// What the pool held of that kind at the time, and its limit.
    pub usage: Usage,
    /// Whether it was the pool's limit that stood in the way, and not the machine's memory.
    pub at_limit: bool,
    /// Up to five who held the most, by tag and owner, the largest first.
    pub holders: Vec<Share>,
    pub(crate) headroom: Headroom,
    /// Whether `wait_at_limit` applies to the call that failed.
    pub(crate) may_wait: bool,
    /// The figures of an overflow that had no room either.
    pub(crate) overflow: Option<Usage>,
}

impl OutOfMemory {
    pub(crate) fn into_error(self) -> Error {
        Error::OutOfMemory(Box::new(self))
    }

    /// What would most likely let the request succeed.
    fn advice(&self) -> &'static str {
        let short = self.requested_bytes.saturating_sub(self.headroom.largest_fit).max(1);
        match self.at_limit {
            true if self.usage.limit_bytes < Some(self.requested_bytes) => {
                "raise the limit, or ask for less"
            }
            _ if self.usage.pending_bytes >= short && self.may_wait => {
                "queued work or a graph still holds the pending memory: synchronise, destroy unused \
                 graphs, or set a longer wait_at_limit"
            }
            _ if self.usage.pending_bytes >= short => {
                "queued work or a graph still holds the pending memory: synchronise, or destroy \
                 unused graphs"
            }
            _ if self.headroom.stranded >= short
                && self.headroom.stranded > self.usage.reserved_bytes / 16 =>
            {
                "free the blocks that lie between the gaps, or allocate long-lived blocks first or in \
                 a partition"
            }
            true if self.may_wait => {
                "free some blocks, raise the limit, or set a longer wait_at_limit"
            }
            true => "free some blocks, or raise the limit",
            false => "free some blocks, or see what else is using the machine's memory",
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |bytes: usize| match bytes {
            0..1024 => format!("{bytes} B"),
            _ => format!("{} ({bytes} B)", ByteSize(bytes as u64)),
        };
        write!(
            f,
            "out of memory on {}, {}: requested {}, live {}, pending {}, cached {}, limit {}",
            self.residency,
            if self.at_limit { "at the pool's limit" } else { "the machine has no more" },
            size(self.requested_bytes),
            size(self.usage.live_bytes),
            size(self.usage.pending_bytes),
            size(self.usage.cached_bytes),
            self.usage.limit_bytes.map_or_else(|| "none".into(), size),
        )?;
        for (place, holder) in self.holders.iter().enumerate() {
            write!(f, "{} {holder}", if place == 0 { "; biggest holders:" } else { "," })?;
        }
        if let Some(Usage { live_bytes, limit_bytes: Some(limit), .. }) = self.overflow {
            let (live, limit) = (ByteSize(live_bytes as u64), ByteSize(limit as u64));
            write!(f, "; the overflow has no room for it either, with {live} of {limit} live")?;
        }
        write!(f, "; {}; {}", self.headroom, self.advice())
    }
}

/// The `CUresult`s that the crate acts on. cudarc's enum lacks some in older versions, and cannot be
/// formatted without a driver.
pub(crate) mod code {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_INITIALIZED: u32 = 3;
    pub const DEINITIALIZED: u32 = 4;
    pub const NO_DEVICE: u32 = 100;
    pub const INVALID_DEVICE: u32 = 101;
    pub const INVALID_CONTEXT: u32 = 201;
    pub const INVALID_HANDLE: u32 = 400;
    pub const NOT_FOUND: u32 = 500;
    pub const NOT_READY: u32 = 600;
    pub const ILLEGAL_ADDRESS: u32 = 700;
    pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
    pub const CONTEXT_IS_DESTROYED: u32 = 709;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const CAPTURE_UNSUPPORTED: u32 = 900;
    pub const CAPTURE_INVALIDATED: u32 = 901;
    pub const CAPTURE_UNJOINED: u32 = 904;
    pub const CAPTURE_IMPLICIT: u32 = 906;
    pub const TIMEOUT: u32 = 909;

    pub(super) fn meaning(code: u32) -> &'static str {
        match code {
            INVALID_VALUE => "invalid value",
            OUT_OF_MEMORY => "out of memory",
            NOT_INITIALIZED => "the driver is not initialised",
            DEINITIALIZED => "the driver is shutting down",
            34 => "the driver library is a stub",
            NO_DEVICE => "no device",
            INVALID_CONTEXT | CONTEXT_IS_DESTROYED => "invalid context",
            217 => "the devices cannot be peers",
            INVALID_HANDLE => "invalid handle",
            NOT_FOUND => "this driver lacks the call",
            ILLEGAL_ADDRESS => "a kernel used an illegal address, and the context is lost",
            710 | 714..=719 => "a kernel failed, and the context is lost",
            801 => "not supported",
            803 | 804 => "the driver's library and kernel module do not match",
            CAPTURE_INVALIDATED => "the stream's capture was invalidated",
            CAPTURE_UNSUPPORTED | 902..=908 => "not allowed during stream capture",
            TIMEOUT => "timed out",
            _ => "see CUresult in cuda.h",
        }
    }
}
