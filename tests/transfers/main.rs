//! Owned transfers, staged copies, pitched rows, warm-up, the huge reserve and the timer.

#[path = "../common/mod.rs"]
mod common;

mod conversions;
mod failures;
mod owned;
mod parts;
mod pitched;
mod reserve;
mod staged;
mod stagger;
mod timer;
mod waiting;

use stratapool::Call;
use stratapool::prelude::*;

/// How many calls of one kind `work` makes.
fn calls(backend: &impl Backend, call: Call, work: impl FnOnce()) -> u64 {
    let before = backend.calls().count(call);
    work();
    backend.calls().count(call) - before
}
