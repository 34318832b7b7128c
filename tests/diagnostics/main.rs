//! What a pool says about itself, on both backends.

#[path = "../common/mod.rs"]
mod common;
mod report;
