//! The calls that free.

use super::abi::{Answer, SUCCESS, answer, is_default};
use super::contexts::{self, Owner};
use super::default_pool::DefaultPool;
use super::index::{self, Entry, Host, HostBlock, Memory};
use super::library::api;
use super::options::Options;
use super::tally::Count;
use super::{endings, streams};
use crate::allocator::record_stream;
use crate::backend::cuda::{Handle, may_be_capturing};
use crate::error::{Result, code};
use crate::policy::{self, BACKLOG_CHECKED_EVERY};
use crate::process::check_running;
use crate::store::{RawBlock, Store};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicUsize;

fn is_on_device(memory: &Memory) -> bool {
    matches!(memory, Memory::Device(_) | Memory::Ordered(..))
}

/// `cuMemFree`. It waits for the device, but not for a stream-ordered block, whose work must be over.
pub(super) fn device(address: usize) -> Answer {
    free(address, is_on_device, |Entry { memory, owner, len, .. }| match memory {
        Memory::Device(block) => {
            let covered =
                cover(&block, owner.opened().map(|it| it.pool.device_store()), owner.users());
            block.leave_home();
            covered
        }
        Memory::Ordered(block, _) => {
            DefaultPool::of(owner.context.device).on_free(len);
            block.leave_home();
            Ok(())
        }
        _ => unreachable!("it is on the device"),
    })
}

/// `cuMemFreeHost`. Every context can use pinned memory.
pub(super) fn host(address: usize) -> Answer {
    free(
        address,
        |memory| matches!(memory, Memory::Host(_)),
        |Entry { memory, owner, .. }| match memory {
            Memory::Host(Host { block: HostBlock::Pinned(block), .. }) => cover(
                &block,
                owner.opened().map(|it| it.pool.pinned_store()),
                contexts::live().into_iter(),
            ),
            Memory::Host(Host { block: HostBlock::OnUse(block), is_named, .. }) => {
                match if is_named { wait_for(contexts::live().into_iter()) } else { Ok(()) } {
                    Ok(()) => block.free(),
                    Err(error) => {
                        std::mem::forget(block);
                        return Err(error);
                    }
                }
                Ok(())
            }
            _ => unreachable!("it is on the host"),
        },
    )
}

/// `cuMemFreeAsync`.
pub(super) fn ordered(address: usize, stream: Handle) -> Answer {
    let current = is_default(stream).then(|| api()?.current_context().ok()).flatten();
    if current == Some(0) {
        return index::visit(address, |_, _| code::INVALID_CONTEXT);
    }
    free(address, is_on_device, |Entry { memory, owner, len, .. }| {
        let (block, home) = match memory {
            Memory::Device(block) => (block, None),
            Memory::Ordered(block, home) => (block, Some(home)),
            _ => unreachable!("it is on the device"),
        };
        home.inspect(|_| DefaultPool::of(owner.context.device).on_free(len));
        let is_at_home =
            home == Some(stream) && current.is_none_or(|it| it == owner.context.handle);
        let is_capturing = may_be_capturing(stream);
        let has_ended = owner.context.was_reset();
        if is_at_home && !has_ended && !is_capturing {
            return Ok(());
        }
        let Some(stream) = streams::borrow(stream).filter(|_| !has_ended) else {
            block.leave_home();
            return wait_for(contexts::live().into_iter()).inspect_err(|_| block.lose_track());
        };
        // What a capture holds says nothing of the work that came before it.
        if !is_capturing {
            block.leave_home();
        }
        record_stream(&block, &stream).inspect_err(|_| block.lose_track())
    })
}

#[inline]
fn free(
    address: usize,
    is_meant: fn(&Memory) -> bool,
    release: impl FnOnce(Entry) -> Result<()>,
) -> Answer {
    let Some(entry) = index::take(address, is_meant) else {
        // The driver might free the page or the segment that starts there.
        return (address != 0 && index::store_of(address).is_some()).then_some(code::INVALID_VALUE);
    };
    let owner = entry.owner;
    if check_running().is_err() {
        // SAFETY: this call has no preconditions, and the program itself is still calling the driver.
        _ = unsafe { owner.context.api.cuCtxSynchronize() };
        std::mem::forget(entry);
        return Some(SUCCESS);
    }
    let outcome = Count::NanosInCalls.timing(|| release(entry));
    owner.context.was_reset().then(|| endings::retire(owner));
    answer(outcome)
}

/// Keeps a block from reuse until the work that `users` have queued has run: by fences if the program has
/// allowed that, or else by waiting.
fn cover(
    block: &RawBlock,
    store: Option<&Store>,
    users: impl Iterator<Item = &'static Owner>,
) -> Result<()> {
    let may_defer = Options::get().is_some_and(|options| options.no_wait)
        && store.is_some_and(|store| !has_backlog(store, block.len()));
    let fence = |user: &Owner| {
        let (driver, context) = (user.driver(), user.context.handle);
        let is_due = may_defer && !user.context.was_reset();
        let fence = is_due.then(|| driver.fence_context(context).ok()?).flatten();
        fence.map(|fence| block.outlast(context, fence))
    };
    wait_for(users.filter(|user| fence(user).is_none())).inspect_err(|_| block.lose_track())
}

pub(super) fn wait_for(mut users: impl Iterator<Item = &'static Owner>) -> Result<()> {
    users.try_for_each(|user| Count::NanosInWaits.timing(|| user.wait()))
}

/// Whether so much is pending that this free should wait after all. To find out takes a query, so it looks
/// only now and then.
fn has_backlog(store: &Store, len: usize) -> bool {
    static DEFERRED: AtomicUsize = AtomicUsize::new(0);
    let before = DEFERRED.fetch_add(len, Ordering::Relaxed);
    before % BACKLOG_CHECKED_EVERY + len >= BACKLOG_CHECKED_EVERY && {
        let usage = store.usage();
        usage.pending_bytes > policy::most_deferred(usage.peak_live_bytes)
    }
}
