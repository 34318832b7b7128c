//! What the program has been given, by address.

use std::collections::btree_map;
use std::sync::LazyLock;

use super::contexts::{self, Owner};
use super::pinning::Pinnable;
use crate::backend::cuda::Handle;
use crate::raw::Addresses;
use crate::raw::sharing::Import;
use crate::store::{RawBlock, Store};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicU64;

pub(super) static INDEX: LazyLock<Addresses<Entry>> = LazyLock::new(Addresses::new);

/// One allocation, as the driver would know it.
pub(super) struct Entry {
    pub memory: Memory,
    /// As requested.
    pub len: usize,
    pub owner: &'static Owner,
    pub syncs_memops: bool,
    /// 0 until somebody asks.
    id: u64,
}

pub(super) enum Memory {
    /// From `cuMemAlloc`.
    Device(RawBlock),
    /// From `cuMemAllocAsync`, on this stream.
    Ordered(RawBlock, Handle),
    Host(Host),
    /// From `cuIpcOpenMemHandle`.
    Imported(#[expect(dead_code, reason = "its drop unmaps it")] Import),
}

pub(super) struct Host {
    pub block: HostBlock,
    /// Those of `cuMemHostAlloc`.
    pub flags: u32,
    /// Whether a copy or a query has named it, as far as anybody watches those.
    pub is_named: bool,
}

pub(super) enum HostBlock {
    Pinned(RawBlock),
    OnUse(Pinnable),
}

impl Entry {
    /// A number that no other allocation ever has, the driver's included.
    pub(super) fn id(&mut self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 48);
        if self.id == 0 {
            self.id = NEXT.fetch_add(1, Ordering::Relaxed);
        }
        self.id
    }
}

pub(super) fn insert(address: usize, len: usize, owner: &'static Owner, memory: Memory) {
    let entry = Entry { memory, len, owner, syncs_memops: false, id: 0 };
    let stale = INDEX.shard(address).insert(address, entry);
    drop(stale);
}

/// Takes out the allocation that starts at `address`, if it is of a kind that `is_meant`.
pub(super) fn take(address: usize, is_meant: impl FnOnce(&Memory) -> bool) -> Option<Entry> {
    match INDEX.shard(address).entry(address) {
        btree_map::Entry::Occupied(found) if is_meant(&found.get().memory) => Some(found.remove()),
        _ => None,
    }
}

/// Visits the allocation that holds `address`, with its start.
pub(super) fn visit<R>(address: usize, visit: impl FnOnce(usize, &mut Entry) -> R) -> Option<R> {
    INDEX.visit(address, |entry| entry.len, visit)
}

/// The store that has this address among its own, in use or not. The driver would take it for part of a page
/// or a segment of ours.
pub(super) fn store_of(address: usize) -> Option<&'static Store> {
    let stores = contexts::live().into_iter().filter_map(Owner::opened).flat_map(|it| it.stores());
    stores.into_iter().find(|store| store.heap().holds(address))
}
