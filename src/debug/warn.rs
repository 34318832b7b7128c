//! Messages for the user.

use std::fmt;
use std::io::Write;

/// These modes are switched on to be heard, also in programs that have no `tracing` subscriber.
/// Unlike `eprintln!`, this cannot panic.
pub(crate) fn warn(message: fmt::Arguments) {
    _ = std::io::stderr().write_all(format!("stratapool: {message}\n").as_bytes());
}
