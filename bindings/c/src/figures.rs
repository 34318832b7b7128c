//! Statistics and descriptions, in C's layout.

use std::ffi::c_int;

/// Where memory is. Later versions may add kinds.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Residency {
    /// Ordinary host memory.
    Pageable = 1,
    /// Page-locked host memory.
    Pinned = 2,
    /// A GPU's own memory.
    Device = 3,
    /// Host memory that stands in for a GPU's own. The CPU cannot use it.
    Overflow = 4,
    /// A GPU's addresses with no memory behind them, while their partition sleeps.
    Asleep = 5,
}

/// One live block.
#[repr(C)]
pub struct Allocation {
    /// Its first address.
    pub address: usize,
    /// Its size as requested.
    pub requested_bytes: usize,
    /// Its size with padding.
    pub reserved_bytes: usize,
    /// Where it lives.
    pub residency: Residency,
    /// The device that it is on, or -1 for host memory.
    pub device: c_int,
    /// Zeros, where later versions can add facts.
    pub unused: [u64; 4],
}

impl From<stratapool::Allocation> for Allocation {
    fn from(found: stratapool::Allocation) -> Self {
        let (residency, device) = match found.residency {
            stratapool::Residency::Device { ordinal } => (Residency::Device, ordinal as c_int),
            stratapool::Residency::Overflow { ordinal } => (Residency::Overflow, ordinal as c_int),
            stratapool::Residency::Asleep { ordinal } => (Residency::Asleep, ordinal as c_int),
            stratapool::Residency::Pinned => (Residency::Pinned, -1),
            _ => (Residency::Pageable, -1),
        };
        let stratapool::Allocation { address, requested_bytes, reserved_bytes, .. } = found;
        let (address, unused) = (address as usize, [0; 4]);
        Self { address, requested_bytes, reserved_bytes, residency, device, unused }
    }
}

/// What is held of one kind of memory. While no other thread uses the pool,
/// live + padding + pending + cached = reserved.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Allocated now, counted as requested.
    pub live_bytes: u64,
    /// What rounding adds to the live bytes.
    pub padding_bytes: u64,
    /// Freed, but queued work or a graph can still touch it.
    pub pending_bytes: u64,
    /// Ready for reuse.
    pub cached_bytes: u64,
    /// What the pool really holds of the driver's or the system's memory.
    pub reserved_bytes: u64,
    /// The most that was live at once.
    pub peak_live_bytes: u64,
    /// The most that was reserved at once.
    pub peak_reserved_bytes: u64,
    /// The sum of all requests ever served.
    pub total_requested_bytes: u64,
    /// The limit on reserved bytes, or `UINT64_MAX` for none.
    pub limit_bytes: u64,
    /// Zeros, where later versions can add figures.
    pub unused: [u64; 7],
}

impl Usage {
    pub(crate) fn total(parts: impl IntoIterator<Item = stratapool::Usage>) -> Self {
        let (mut sum, mut limit) = (Self::default(), None::<u64>);
        for part in parts {
            sum.live_bytes += part.live_bytes as u64;
            sum.padding_bytes += part.padding_bytes as u64;
            sum.pending_bytes += part.pending_bytes as u64;
            sum.cached_bytes += part.cached_bytes as u64;
            sum.reserved_bytes += part.reserved_bytes as u64;
            sum.peak_live_bytes += part.peak_live_bytes as u64;
            sum.peak_reserved_bytes += part.peak_reserved_bytes as u64;
            sum.total_requested_bytes =
                sum.total_requested_bytes.wrapping_add(part.total_requested_bytes);
            let own = part.limit_bytes.map_or(u64::MAX, |bytes| bytes as u64);
            limit = Some(own.saturating_add(limit.unwrap_or(0)));
        }
        Self { limit_bytes: limit.unwrap_or(u64::MAX), ..sum }
    }
}

/// What is held of each kind of memory.
#[repr(C)]
pub struct Stats {
    /// Ordinary host memory, which belongs to no device.
    pub pageable: Usage,
    /// Page-locked host memory.
    pub pinned: Usage,
    /// The GPU's memory.
    pub device: Usage,
    /// Zeros, where a later version can add a kind of memory.
    pub unused: [u64; 16],
}

// Callers provide the memory for these, so a new field must come out of `unused`.
const _: () = assert!(size_of::<Allocation>() == 64);
const _: () = assert!(size_of::<Usage>() == 128 && size_of::<Stats>() == 512);
