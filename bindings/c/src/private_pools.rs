//! PyTorch's private pools, for the Python package alone. `native/internal.h` there declares these.

use std::ffi::c_int;

use stratapool::__raw::{Blocks, PrivatePool};

use crate::arguments::{Stream, ordinal_to_open};
use crate::status::{Status, boundary};

/// Makes a pool that holds nothing.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_new(pool: &mut *mut PrivatePool, device: c_int) -> Status {
    boundary(|| {
        *pool = Box::into_raw(Box::new(PrivatePool::new(ordinal_to_open(device)?)?));
        Ok(())
    })
}

/// Ends a pool whose chunks have all been detached.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_delete(_: Option<Box<PrivatePool>>) {}

/// `new_chunk` becomes the length of the chunk that was added at `address`, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_alloc(
    pool: &PrivatePool,
    size: usize,
    stream: Stream,
    address: &mut usize,
    new_chunk: &mut usize,
) -> Status {
    boundary(|| {
        let carved = pool.allocate(size, stream.addr())?;
        (*address, *new_chunk) = (carved.address, carved.new_chunk.unwrap_or(0));
        Ok(())
    })
}

/// Frees a block that only its own stream has used.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_free(pool: &PrivatePool, address: usize) -> Status {
    boundary(|| Ok(pool.free(address)?))
}

/// Frees a block that other streams have used too.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_free_later(pool: &PrivatePool, address: usize) -> Status {
    boundary(|| Ok(pool.free_later(address)?))
}

/// A capture in the pool has ended.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_fence(pool: &PrivatePool) -> Status {
    boundary(|| Ok(pool.fence()?))
}

/// Makes a free range a block again.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_claim(
    pool: &PrivatePool,
    address: usize,
    size: usize,
) -> Status {
    boundary(|| Ok(pool.claim(address, size)?))
}

/// `chunk` becomes one that has no block, for `stratapool_framework_free_when_idle`, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_private_detach_chunk(pool: &PrivatePool, chunk: &mut usize) -> Status {
    boundary(|| {
        Blocks::get()?;
        *chunk = pool.detach_chunk()?.unwrap_or(0);
        Ok(())
    })
}
