//! Faults that users of other GPU allocators have met, each reduced to a small case.
//!
//! A and B are streams. To *hold* one is to queue work on it that lasts until the test lets it go.

#[path = "../common/mod.rs"]
mod common;

mod arenas;
mod crowds;
mod devices;
mod faults;
mod footprint;
mod giving_back;
mod graphs;
mod growable;
mod heap;
mod limits;
mod milestones;
mod outside;
mod overflow;
mod overtaken;
mod partitions;
mod pinned;
mod right_bytes;
mod sleep;
mod stranding;
mod streams;
mod uses;
