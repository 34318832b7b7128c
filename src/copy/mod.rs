//! The copies and fills that the pool queues itself.

mod fenced;
mod pipeline;
mod queue;
mod resize;
mod staging;
mod threads;
mod waker;

pub(crate) use fenced::queue_fenced;
pub(crate) use pipeline::WORTH_STAGING;
pub(crate) use queue::{Queue, Side};
pub(crate) use resize::resize;
pub(crate) use staging::{Lender, Staging};
pub(crate) use waker::{WakeUp, passed};
