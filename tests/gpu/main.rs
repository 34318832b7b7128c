//! What only a real driver can show: cudarc's own calls on pooled buffers, and what stalls.
//!
//! These are ignored by default, and fail when they are asked to run where there is no GPU.

#[path = "../common/mod.rs"]
mod common;

mod contexts;
mod differential;
mod drop_in;
mod libraries;
mod parts;
mod soak;
mod stalls;
