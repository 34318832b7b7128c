//! Who may touch a block, and when: stream order, fences and graphs.
//!
//! Fences are lazy at home and eager abroad. A free on the block's own stream only notes the
//! [`Timeline`]'s epoch, and an event is recorded when someone else wants the block. A use on
//! another stream is one of the block's [`Uses`], and leaves a [`Wait`] behind when it is freed.
#![forbid(unsafe_code)]

mod destination;
mod home;
mod milestone;
mod part;
mod stream;
#[cfg(all(test, not(loom)))]
mod tests;
mod timeline;
mod timelines;
mod uses;
mod wait;
mod wakefulness;

pub(crate) use destination::Destination;
pub(crate) use home::Home;
pub(crate) use milestone::Milestone;
pub(crate) use part::Part;
pub(crate) use stream::Need;
pub(crate) use timeline::{CLEAN, Cover, GRAPH_ONLY, Timeline};
pub(crate) use timelines::{Timelines, Waiter};
pub(crate) use uses::{Intent, SlotNumber, Tracking, UnderWay, Use, Uses};
pub(crate) use wait::Wait;
pub(crate) use wakefulness::{Awake, Wakefulness};
