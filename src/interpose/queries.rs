//! Questions about an address or about free memory, answered as for the driver's own allocations.

use super::abi::{Answer, Call, Pointer, SUCCESS, Status, answer};
use super::allocate::DEVICE_MAP;
use super::contexts::{self, Owner};
use super::copies::on_named;
use super::default_pool::{self, DefaultPool};
use super::index::{self, Memory};
use super::options::Options;
use crate::error::code;
use crate::heap::Heap;
use crate::policy::BASE_PAGE;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const IS_RDMA_CAPABLE: u32 = 15;
const ACCESS_FLAGS: u32 = 16;
const POOL_HANDLE: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_START: u32 = 19;
const MAPPING_ID: u32 = 20;

const ON_DEVICE: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Device,
    Ordered,
    Host { flags: u32 },
    Imported,
}

/// What the driver would know of an allocation.
struct Facts {
    start: usize,
    len: usize,
    id: u64,
    kind: Kind,
    owner: &'static Owner,
    syncs_memops: bool,
}

/// An address of the pool's that is in no block. The driver would describe its page.
struct Idle;

/// An attribute's value, in its own size.
enum Value {
    Word(usize),
    Int(u32),
    Flag(bool),
}

/// `None` for an address that the driver can answer for.
fn facts(address: usize) -> Option<Result<Facts, Idle>> {
    let found = index::visit(address, |start, entry| {
        on_named(entry);
        let kind = match &entry.memory {
            Memory::Device(_) => Kind::Device,
            Memory::Ordered(..) => Kind::Ordered,
            Memory::Host(host) => Kind::Host { flags: host.flags },
            Memory::Imported(_) => Kind::Imported,
        };
        let (len, owner, syncs_memops) = (entry.len, entry.owner, entry.syncs_memops);
        Facts { start, len, id: entry.id(), kind, owner, syncs_memops }
    });
    // A Rust program can have blocks from the pool itself as well.
    let is_idle = || index::store_of(address).is_some_and(|it| it.locate(address as u64).is_none());
    found.map(Ok).or_else(|| is_idle().then_some(Err(Idle)))
}

impl Facts {
    /// `None` where the answer for the page holds for the block too.
    fn attribute(&self, which: u32) -> Option<Value> {
        let (context, is_ordered) = (&self.owner.context, self.kind == Kind::Ordered);
        let mapping =
            self.start / BASE_PAGE * BASE_PAGE..(self.start + self.len).next_multiple_of(BASE_PAGE);
        Some(match which {
            // The block may be in the overflow.
            MEMORY_TYPE if matches!(self.kind, Kind::Device | Kind::Ordered) => {
                Value::Int(ON_DEVICE)
            }
            MAPPING_START => Value::Word(mapping.start),
            MAPPING_SIZE => Value::Word(mapping.len()),
            CONTEXT => Value::Word(if is_ordered { 0 } else { context.handle }),
            SYNC_MEMOPS => Value::Flag(self.syncs_memops),
            BUFFER_ID => Value::Word(self.id as usize),
            DEVICE_ORDINAL if self.kind != Kind::Imported => Value::Int(context.ordinal as u32),
            IS_LEGACY_IPC_CAPABLE => Value::Flag(self.kind == Kind::Device),
            RANGE_START => Value::Word(self.start),
            RANGE_SIZE => Value::Word(self.len),
            ALLOWED_HANDLE_TYPES => Value::Int(0),
            POOL_HANDLE if is_ordered => Value::Word(default_pool::handle(context.device)?),
            _ => return None,
        })
    }
}

impl Idle {
    fn attribute(which: u32, address: usize) -> Option<Value> {
        const NO_DEVICE: i32 = -2;
        match which {
            CONTEXT | DEVICE_POINTER | BUFFER_ID | RANGE_START | RANGE_SIZE
            | ALLOWED_HANDLE_TYPES | MAPPING_SIZE | MAPPING_START | MAPPING_ID => {
                Some(Value::Word(0))
            }
            HOST_POINTER => Some(Value::Word(address)),
            MEMORY_TYPE | ACCESS_FLAGS => Some(Value::Int(0)),
            DEVICE_ORDINAL => Some(Value::Int(NO_DEVICE as u32)),
            MAPPED | IS_LEGACY_IPC_CAPABLE | IS_RDMA_CAPABLE => Some(Value::Flag(false)),
            _ => None,
        }
    }
}

impl Value {
    /// The driver has just written the same attribute there.
    fn overwrite(self, out: Pointer<u8>) {
        // SAFETY: each variant has the size of its attributes. A flag may have just one byte.
        unsafe {
            match self {
                Self::Word(word) => out.cast().set(word),
                Self::Int(int) => out.cast().set(int),
                Self::Flag(flag) => out.set(flag.into()),
            }
        }
    }
}

pub(super) fn attribute(
    call: &Call<impl Fn() -> Status>,
    out: Pointer<u8>,
    which: u32,
    address: usize,
) -> Answer {
    let Ok(facts) = facts(address)? else { return Some(code::INVALID_VALUE) };
    Some(call.then(|| facts.attribute(which).into_iter().for_each(|value| value.overwrite(out))))
}

pub(super) fn attributes(
    call: &Call<impl Fn() -> Status>,
    count: u32,
    which: Pointer<u32>,
    outs: Pointer<Pointer<u8>>,
    address: usize,
) -> Answer {
    let facts = facts(address)?;
    let value = |which| {
        facts.as_ref().map_or_else(|_| Idle::attribute(which, address), |it| it.attribute(which))
    };
    // SAFETY: each array has that many.
    let asked = unsafe { which.many(count as usize).zip(outs.many(count as usize)) };
    Some(call.then(|| asked.for_each(|(which, out)| _ = value(which).map(|it| it.overwrite(out)))))
}

/// Pages cannot have this attribute, but their whole context can.
pub(super) fn set_attribute(value: Pointer<u8>, which: u32, address: usize) -> Answer {
    const CONTEXT_SYNCS_MEMOPS: u32 = 0x80;
    let is_on = value.get().filter(|_| which == SYNC_MEMOPS)? != 0;
    let context = index::visit(address, |_, entry| {
        entry.syncs_memops = is_on;
        &entry.owner.context
    })?;
    let (api, mut flags) = (context.api, 0);
    // SAFETY: these touch only the flags of the current context.
    let set = |_entered| unsafe {
        api.cuCtxGetFlags(&mut flags)?;
        api.cuCtxSetFlags(flags | CONTEXT_SYNCS_MEMOPS)
    };
    answer(if is_on && !context.was_reset() { context.enter().and_then(set) } else { Ok(()) })
}

pub(super) fn address_range(start: Pointer<usize>, len: Pointer<usize>, address: usize) -> Answer {
    start.present().or(len.present())?;
    let Ok(facts) = facts(address)? else { return Some(code::NOT_FOUND) };
    start.set(facts.start);
    len.set(facts.len);
    Some(SUCCESS)
}

pub(super) fn host_flags(out: Pointer<u32>, address: usize) -> Answer {
    match facts(address)? {
        Ok(Facts { kind: Kind::Host { flags }, .. }) => out.present()?.set(flags | DEVICE_MAP),
        _ => return Some(code::INVALID_VALUE),
    }
    Some(SUCCESS)
}

/// For mapped host pages, the driver gives the start of the page.
pub(super) fn device_pointer(
    call: &Call<impl Fn() -> Status>,
    out: Pointer<usize>,
    address: usize,
) -> Answer {
    if facts(address).is_some_and(|it| !matches!(it, Ok(Facts { kind: Kind::Host { .. }, .. }))) {
        return Some(code::INVALID_VALUE);
    }
    index::store_of(address).map(|_| call.then(|| out.set(address)))
}

/// For a call that takes only what the program has mapped or registered itself. Given a page of ours, a library
/// would share that whole, and take the block for its start.
pub(super) fn refuse(address: usize) -> Answer {
    facts(address).map(|_| code::INVALID_VALUE)
}

/// What the pools could give back counts as free, and a limit as the size of the device.
pub(super) fn free_memory(
    call: &Call<impl Fn() -> Status>,
    free: Pointer<usize>,
    total: Pointer<usize>,
) -> Answer {
    Options::get().filter(|options| options.host_only.is_none())?;
    let owner = Owner::current()?;
    let own = owner.opened().or_else(|| owner.is_configured().then(|| owner.open())?);
    let heap = own.map(|own| own.pool.device_store().heap());
    let neighbours =
        contexts::live().into_iter().filter(|it| it.context.device == owner.context.device);
    let idle = |owner: &Owner| {
        let store = owner.opened()?.pool.device_store();
        let (usage, stranded) = (store.usage(), store.headroom().map_or(0, |it| it.stranded));
        Some((usage.cached_bytes + usage.pending_bytes).saturating_sub(stranded))
    };
    Some(call.then(|| {
        let limit = heap.and_then(Heap::limit).unwrap_or(usize::MAX);
        let on_device = free.get().unwrap_or(0) + neighbours.filter_map(idle).sum::<usize>();
        let in_limit = limit
            .saturating_sub(heap.map_or(0, Heap::reserved))
            .saturating_add(idle(owner).unwrap_or(0));
        free.set(
            on_device.min(in_limit).saturating_sub(DefaultPool::of(owner.context.device).idle()),
        );
        total.set(total.get().unwrap_or(0).min(limit));
    }))
}
