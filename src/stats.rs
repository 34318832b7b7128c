//! Figures about a pool, and about one allocation.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;

use crate::residency::Residency;

/// What a pool holds of each kind of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Ordinary host memory.
    pub pageable: Usage,
    /// Page-locked host memory.
    pub pinned: Usage,
    /// The GPU's memory.
    pub device: Usage,
    /// Host memory that [stands in](crate::Builder::overflow_limit) for the GPU's.
    pub overflow: Usage,
}

/// What a pool holds of one kind of memory.
///
/// `live + padding + pending + cached = reserved` whenever no other thread is using the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// Allocated now, counted as requested.
    pub live_bytes: usize,
    /// What rounding and alignment add to the live bytes.
    pub padding_bytes: usize,
    /// Freed, but not yet reusable: queued work or a graph can still touch it, or a fence failed.
    pub pending_bytes: usize,
    /// Ready for reuse, an arena's unused room included.
    pub cached_bytes: usize,
    /// What the pool really holds of the driver's or the system's memory.
    pub reserved_bytes: usize,
    /// The most that was live at once. It is exact while one stream, thread or worker allocates,
    /// and with several it can be out by up to 4 MiB for each.
    pub peak_live_bytes: usize,
    /// The most that was reserved at once.
    pub peak_reserved_bytes: usize,
    /// The sum of all requests ever served. Memory is reused, so this can exceed the machine's.
    pub total_requested_bytes: u64,
    /// How many times a page was moved to another address, to stay within the memory that there is.
    pub page_moves: u64,
    /// The limit on reserved bytes, if one was set.
    pub limit_bytes: Option<usize>,
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8}", "")?;
        let titles =
            ["live", "padding", "pending", "cached", "reserved", "peak live", "peak reserved"];
        titles.iter().try_for_each(|title| write!(f, " {title:>13}"))?;
        let kinds = [("pageable", self.pageable), ("pinned", self.pinned), ("device", self.device)];
        let overflow = Some(("overflow", self.overflow)).filter(|(_, it)| it.limit_bytes.is_some());
        for (name, u) in kinds.into_iter().chain(overflow) {
            write!(f, "\n{name:8}")?;
            let now =
                [u.live_bytes, u.padding_bytes, u.pending_bytes, u.cached_bytes, u.reserved_bytes];
            for bytes in now.into_iter().chain([u.peak_live_bytes, u.peak_reserved_bytes]) {
                write!(f, " {:>13}", ByteSize(bytes as u64).to_string())?;
            }
        }
        Ok(())
    }
}

/// What a pool's cached memory is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Headroom {
    /// Cached bytes that share a page or a segment with a block, and so serve only what fits beside it.
    pub stranded: usize,
    /// The largest request that would be served.
    pub largest_fit: usize,
    /// The same from whole pages or segments alone, which serve every partition.
    pub largest_fresh: usize,
}

impl fmt::Display for Headroom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [stranded, largest] = [self.stranded, self.largest_fit].map(|it| ByteSize(it as u64));
        if self.stranded > 0 {
            write!(f, "{stranded} of the cached memory is stranded between live blocks, and ")?;
        }
        write!(f, "the largest request that would fit is {largest} ({} B)", self.largest_fit)
    }
}

/// A description of one live allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Allocation {
    /// Its first address.
    pub address: u64,
    /// Its size as requested.
    pub requested_bytes: usize,
    /// Its size with padding.
    pub reserved_bytes: usize,
    /// Where it lives.
    pub residency: Residency,
    /// Who allocated it.
    pub owner: Owner,
    /// The tag that its request had.
    pub tag: Option<&'static str>,
}

/// Who made an allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Owner {
    /// A caller that asked the pool itself for host memory.
    Host,
    /// A caller that asked the pool itself for device memory, on the stream with this handle.
    Stream(u64),
    /// A scope of the worker with this name.
    Worker(Arc<str>),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("host"),
            Self::Stream(handle) => f.pad(&format!("stream {handle:#x}")),
            Self::Worker(name) => f.pad(name),
        }
    }
}

/// The part of one kind of memory that belongs to a stream, a worker or a tag.
///
/// A figure is `None` where the pool does not keep it, since that would slow every request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Share {
    /// Whose it is.
    pub name: String,
    /// How many blocks are live. A chunk of CPU scratch counts as one.
    pub live_blocks: usize,
    /// Allocated now, counted as requested.
    pub live_bytes: usize,
    /// The most that was live at once.
    pub peak_live_bytes: Option<usize>,
    /// Freed, but not yet reusable.
    pub pending_bytes: Option<usize>,
    /// Ready for reuse.
    pub cached_bytes: Option<usize>,
    /// The sum of all requests ever served.
    pub total_requested_bytes: Option<u64>,
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, bytes) = (printable(&self.name), ByteSize(self.live_bytes as u64));
        let plural = if self.live_blocks == 1 { "" } else { "s" };
        write!(f, "{name} ({bytes} in {} block{plural})", self.live_blocks)
    }
}

/// Writes that [checked mode](crate::Builder::checked) found outside a block, in a freed one, or under a
/// read guard.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Damage {
    /// The block, which may have been freed since.
    pub allocation: Allocation,
    /// Where the first changed byte is, from the block's address. Below 0 it is an underrun, from
    /// the requested size up an overrun, and in between a write after the free or under a read guard.
    pub offset: isize,
    /// How many bytes had changed.
    pub bytes: usize,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) was_being_read: bool,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { allocation, offset, bytes, was_being_read } = self;
        let Allocation { address, requested_bytes, residency, owner, tag, .. } = allocation;
        let kind = match usize::try_from(*offset) {
            Err(_) => "write before the start",
            Ok(offset) if offset >= *requested_bytes => "write past the end",
            Ok(_) if *was_being_read => "write under a read guard",
            Ok(_) => "write after free",
        };
        write!(
            f,
            "{kind}: {bytes} B changed, the first at offset {offset} of the {requested_bytes} B \
             block {} at {address:#x} ({residency}, {})",
            tag.map_or_else(|| UNTAGGED.into(), |tag| format!("{tag:?}")),
            printable(&owner.to_string()),
        )
    }
}

/// Adds up [`Share`]s by a key.
pub(crate) struct Shares<K>(BTreeMap<K, Share>);

impl<K: Ord> Shares<K> {
    pub(crate) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(crate) fn of(&mut self, key: K) -> &mut Share {
        self.0.entry(key).or_default()
    }

    pub(crate) fn count(&mut self, key: K, bytes: usize) {
        let share = self.of(key);
        share.live_blocks += 1;
        share.live_bytes += bytes;
    }

    /// The largest first.
    pub(crate) fn ranked(self, name: impl Fn(K) -> String) -> Vec<Share> {
        let named = self.0.into_iter().map(|(key, share)| Share { name: name(key), ..share });
        let mut shares: Vec<Share> = named.collect();
        shares.sort_by_key(|share| Reverse((share.live_bytes, share.total_requested_bytes)));
        shares
    }
}

/// What stands for the tag of a request that had none.
pub(crate) const UNTAGGED: &str = "(untagged)";

/// A name that cannot break a line or steer a terminal.
pub(crate) fn printable(name: &str) -> String {
    let turns_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_hidden = |c: char| c.is_control() || turns_text(c);
    let shown = |c: char| if is_hidden(c) { c.escape_default().collect() } else { c.to_string() };
    name.chars().map(shown).collect()
}
