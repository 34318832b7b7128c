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
    /// Host memory that [stands in](crate::Builder::overflow_limit) for a GPU's own. Kernels and copies
    /// use it at the speed of the bus, and the CPU cannot use it.
    Overflow {
        /// Which GPU.
        ordinal: usize,
    },
    /// A GPU's addresses with no memory behind them, while their partition [sleeps](crate::Partition::sleep).
    Asleep {
        /// Which GPU.
        ordinal: usize,
    },
}

impl Residency {
    /// Whether the CPU can use the memory.
    pub(crate) fn is_for_cpu(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned)
    }
}

impl fmt::Display for Residency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pageable => f.pad("pageable"),
            Self::Pinned => f.pad("pinned"),
            Self::Device { ordinal } => f.pad(&format!("device {ordinal}")),
            Self::Overflow { ordinal } => f.pad(&format!("overflow of device {ordinal}")),
            Self::Asleep { ordinal } => f.pad(&format!("asleep on device {ordinal}")),
        }
    }
}
