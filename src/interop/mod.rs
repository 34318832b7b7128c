//! Pooled buffers in cudarc's own calls, and the global pools that make them a drop-in.
//!
//! cudarc's traits cannot return errors. So a failure here is left in the stream's context, where
//! cudarc's next call finds it, and the block is never reused.

mod backend;
mod convert;
mod global;
mod launch;
mod peek;
mod pitched;
mod slices;
mod tracker;

pub use global::{PooledStream, global};
