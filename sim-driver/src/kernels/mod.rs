//! The kernels that can be launched, by name. Each does the work of its whole grid.

mod arguments;
mod basic;
mod check;

pub use arguments::Arguments;
use stratapool::__sim::Work;

/// Reads a launch's arguments, and gives the work to queue.
type Launch = fn(&mut Arguments) -> Vec<Work>;

pub const KERNELS: &[(&str, Launch)] = &[
    ("blend", basic::blend),
    ("gate", basic::gate),
    ("inspect", check::inspect),
    ("spin", basic::spin),
    ("stamp", basic::stamp),
    ("verify", basic::verify),
];
