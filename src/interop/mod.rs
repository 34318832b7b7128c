//! Pooled buffers in cudarc's own calls, and the global pools that make them a drop-in.
//!
//! cudarc's traits cannot return errors. So a failure here is left in the stream's context, where
//! cudarc's next call finds it, and the block is never reused.

mod global;
mod launch;
mod pitched;
mod slices;

use cudarc::driver::CudaStream;
pub use global::{PooledStream, global};

use crate::error::Error;
use crate::store::RawBlock;

fn defer(error: Error, block: &RawBlock, stream: &CudaStream) {
    block.lose_track();
    stream.context().record_err::<()>(Err(error.into()));
}
