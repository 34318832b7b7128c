//! The calls that name host memory to the GPU.

use super::abi::{Answer, Pointer};
use super::index::{self, Entry, HostBlock, Memory};
use super::options::Options;
use super::tally::Count;
use crate::policy::WORTH_LEAVING_PAGEABLE;

const HOST_MEMORY: usize = 1;

/// `CUDA_MEMCPY2D`: for the source and then the destination, the place, kind, host address, device address
/// and layout.
pub(super) type Copy2d = [[usize; 7]; 2];
/// `CUDA_MEMCPY3D` and its peer form, in the same way.
pub(super) type Copy3d = [[usize; 11]; 2];
/// `CUDA_MEMCPY3D_BATCH_OP`: two operands of five words, each with its address second, and then the extent.
pub(super) type BatchOp = [usize; 14];

/// Never answers: it only prepares for the driver's own call.
pub(super) fn name(addresses: impl IntoIterator<Item = usize>) -> Answer {
    Options::if_read().filter(|options| options.pin_on_use || options.report)?;
    addresses.into_iter().for_each(|address| _ = index::visit(address, |_, entry| on_named(entry)));
    None
}

pub(super) fn on_named(entry: &mut Entry) {
    let Memory::Host(host) = &mut entry.memory else { return };
    if !std::mem::replace(&mut host.is_named, true) {
        Count::NamedBytes.add(entry.len);
        (entry.len >= WORTH_LEAVING_PAGEABLE).then(|| Count::SparableBytes.remove(entry.len));
    }
    if let HostBlock::OnUse(block) = &mut host.block
        && !block.is_pinned()
    {
        Count::NanosInCalls.timing(|| block.pin());
    }
}

/// The kind has 32 bits, and padding after it.
fn address(&[kind, host, device]: &[usize; 3]) -> usize {
    if kind as u32 as usize == HOST_MEMORY { host } else { device }
}

pub(super) fn name_2d(copy: Pointer<Copy2d>) -> Answer {
    name(copy.get()?.map(|[_, _, side @ .., _, _]| address(&side)))
}

pub(super) fn name_3d(copy: Pointer<Copy3d>) -> Answer {
    name(copy.get()?.map(|[_, _, _, _, side @ .., _, _, _, _]| address(&side)))
}

pub(super) fn name_batch(to: Pointer<usize>, from: Pointer<usize>, count: usize) -> Answer {
    // SAFETY: each array has an address for each copy.
    name(unsafe { to.many(count).chain(from.many(count)) })
}

pub(super) fn name_3d_batch(count: usize, copies: Pointer<BatchOp>) -> Answer {
    // SAFETY: there are that many.
    name(unsafe { copies.many(count) }.flat_map(|copy| [copy[1], copy[6]]))
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::{CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUDA_MEMCPY3D_PEER};

    #[test]
    fn the_sides_of_a_copy_lie_where_the_header_has_them() {
        macro_rules! words {
            ($copy:ty) => {
                [
                    offset_of!($copy, srcMemoryType),
                    offset_of!($copy, srcDevice),
                    offset_of!($copy, dstMemoryType),
                    offset_of!($copy, dstHost),
                ]
                .map(|bytes| bytes / 8)
            };
        }
        assert_eq!(words!(CUDA_MEMCPY2D), [2, 4, 7 + 2, 7 + 3]);
        assert_eq!(
            [words!(CUDA_MEMCPY3D), words!(CUDA_MEMCPY3D_PEER)],
            [[4, 6, 11 + 4, 11 + 5]; 2]
        );
    }
}
