//! The kinds of memory.

use std::fmt;

/// Where an allocation's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Residency {
    /// Ordinary host memory, of which the driver knows nothing.
    Pageable,
    /// Page-locked host memory, which a GPU can copy at the speed of the bus.
    Pinned,
    /// A GPU's own memory.
    Device {
        /// Which GPU.
        ordinal: usize,
    },
}

impl fmt::Display for Residency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pageable => f.pad("pageable"),
            Self::Pinned => f.pad("pinned"),
            Self::Device { ordinal } => f.pad(&format!("device {ordinal}")),
        }
    }
}
