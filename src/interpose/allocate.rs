//! The calls that allocate. One with a mistake in it goes to the driver, which has the right error.

use super::abi::{Answer, Pointer, SUCCESS, is_default};
use super::contexts::{Opened, Owner};
use super::default_pool::{self, DefaultPool};
use super::index::{self, Host, HostBlock, Memory};
use super::options::Options;
use super::pinning::{Pinnable, drop_spares};
use super::tally::{self, Count, LAST_FAILURE};
use super::{endings, streams};
use crate::backend::RawStream;
use crate::backend::cuda::{Handle, may_be_capturing};
use crate::error::{Error, Result, code};
use crate::policy::WORTH_LEAVING_PAGEABLE;
use crate::raw::DEVICE_ALIGN;
use crate::request::{Access, Request};

pub(super) const DEVICE_MAP: u32 = 2;
/// With these, portable and write-combined. The last is only advice.
const HOST_FLAGS: u32 = 1 | DEVICE_MAP | 4;

pub(super) fn device(out: Pointer<usize>, len: usize) -> Answer {
    Options::get().filter(|options| options.host_only.is_none())?;
    serve(
        out,
        len,
        Owner::current()?,
        Count::DeviceBlocks,
        |Opened { pool, own_stream, .. }| {
            let block =
                pool.allocate_raw(&Request::new(len, Access::gpu(own_stream)).align(DEVICE_ALIGN))?;
            // Under pressure the block comes with work still to run, and any stream may use it at once.
            match Count::NanosInWaits.timing(|| block.wait_for_last_owner())? {
                true => Ok((block.address(), Memory::Device(block))),
                false => {
                    Err(Error::Driver { call: "fencing earlier work", code: code::OUT_OF_MEMORY })
                }
            }
        },
    )
}

pub(super) fn pitched(
    out: Pointer<usize>,
    pitch: Pointer<usize>,
    width: usize,
    height: usize,
    element: u32,
) -> Answer {
    pitch.present().filter(|_| matches!(element, 4 | 8 | 16))?;
    let row = width.checked_next_multiple_of(DEVICE_ALIGN)?;
    device(out, row.checked_mul(height)?)
        .inspect(|&status| _ = (status == SUCCESS).then(|| pitch.set(row)))
}

pub(super) fn ordered(out: Pointer<usize>, len: usize, stream: Handle) -> Answer {
    Options::get().filter(|options| options.host_only.is_none())?;
    if may_be_capturing(stream) {
        return default_pool::on_graph_allocates();
    }
    let (owner, kept) = match is_default(stream) {
        true => (Owner::current()?, None),
        false => streams::keep(stream).map(|(owner, kept)| (owner, Some(kept)))?,
    };
    DefaultPool::is_current(owner).then_some(())?;
    serve(out, len, owner, Count::OrderedBlocks, |Opened { pool, default_streams, .. }| {
        let home = kept.as_ref().unwrap_or_else(|| &default_streams[stream - RawStream::LEGACY]);
        let block = pool.allocate_raw(&Request::new(len, Access::gpu(home)).align(DEVICE_ALIGN))?;
        DefaultPool::of(owner.context.device).on_allocate(len);
        Ok((block.address(), Memory::Ordered(block, stream)))
    })
}

pub(super) fn host(out: Pointer<usize>, len: usize, flags: u32) -> Answer {
    // What is large enough for direct I/O is aligned for it, as the driver's is.
    const FOR_DIRECT_IO: usize = 4096;
    let (options, owner) =
        (Options::get().filter(|_| flags & !HOST_FLAGS == 0)?, Owner::current()?);
    serve(out, len, owner, Count::PinnedBlocks, |&Opened { pool, .. }| {
        let (address, block) = if options.pin_on_use && len >= WORTH_LEAVING_PAGEABLE {
            Pinnable::new(owner, pool, len)
                .map(|block| (block.address(), HostBlock::OnUse(block)))?
        } else {
            let align = if len < FOR_DIRECT_IO { DEVICE_ALIGN } else { FOR_DIRECT_IO };
            let pin = || pool.allocate_raw(&Request::new(len, Access::Transfer).align(align));
            let block =
                pin().or_else(|error| if drop_spares(|_| true) { pin() } else { Err(error) })?;
            (block.address(), HostBlock::Pinned(block))
        };
        Count::PinnedBytes.add(len);
        (len >= WORTH_LEAVING_PAGEABLE).then(|| Count::SparableBytes.add(len));
        Ok((address, Memory::Host(Host { block, flags, is_named: false })))
    })
}

#[inline]
fn serve(
    out: Pointer<usize>,
    len: usize,
    owner: &'static Owner,
    kind: Count,
    allocate: impl FnOnce(&'static Opened) -> Result<(usize, Memory)>,
) -> Answer {
    out.present().filter(|_| (1..=isize::MAX as usize).contains(&len))?;
    let opened = owner.opened().or_else(|| owner.open().inspect(|_| endings::clear_up()))?;
    match Count::NanosInCalls.timing(|| allocate(opened)) {
        Ok((address, memory)) => {
            index::insert(address, len, owner, memory);
            kind.add(1);
            out.set(address);
            Some(SUCCESS)
        }
        Err(Error::Exiting) => None,
        Err(error) => {
            out.set(0);
            Count::Failures.add(1);
            tally::is_kept().then(|| *LAST_FAILURE.lock() = Some(error.clone()));
            Some(error.status())
        }
    }
}
