//! Facts that cudarc shows only in its `Debug` text.
//!
//! Should a later cudarc word it otherwise, these find nothing. They never guess.

use std::fmt::{self, Debug, Write};

use cudarc::driver::{CudaStream, LaunchArgs};

/// Whether dropping the stream destroys its handle. In doubt, it does not.
pub(super) fn owns_its_handle(stream: &CudaStream) -> bool {
    Head::of(stream, None).field("owned") == Some("true")
}

/// The handle of the stream that a launch is for.
pub(super) fn launch_handle(launch: &LaunchArgs) -> Option<usize> {
    hex(Head::of(launch, Some("ctx")).field("cu_stream")?)
}

/// The context of a launch's stream, and whether cudarc records the events of its arguments.
pub(super) fn launch_context(launch: &LaunchArgs) -> Option<(usize, bool)> {
    read_context(&Head::of(launch, Some("error_state")))
}

fn read_context(head: &Head) -> Option<(usize, bool)> {
    let tracks = head.field("num_streams")? != "0" && head.field("event_tracking")? == "true";
    Some((hex(head.field("cu_ctx")?)?, tracks))
}

fn hex(text: &str) -> Option<usize> {
    usize::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// The start of a value's `Debug` text, on the stack.
struct Head {
    text: [u8; 320],
    len: usize,
    /// The name of the field at which to stop formatting.
    stop: Option<&'static str>,
}

impl Head {
    fn of(value: &impl Debug, stop: Option<&'static str>) -> Self {
        let mut head = Self { text: [0; 320], len: 0, stop };
        _ = write!(head, "{value:?}");
        head
    }

    /// The value of the first field called `name`, if the text has all of it.
    fn field(&self, name: &str) -> Option<&str> {
        let text = std::str::from_utf8(&self.text[..self.len]).ok()?;
        let mut words = text.split_inclusive(' ');
        words.find(|word| word.strip_suffix(": ") == Some(name))?;
        Some(words.next()?.strip_suffix(' ')?.trim_end_matches(','))
    }
}

impl Write for Head {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        let room = self.text.get_mut(self.len..self.len + piece.len());
        room.filter(|_| Some(piece) != self.stop)
            .ok_or(fmt::Error)?
            .copy_from_slice(piece.as_bytes());
        self.len += piece.len();
        Ok(())
    }
}

#[cfg(test)]
#[expect(dead_code, reason = "the fields are read through `Debug`")]
mod tests {
    use super::*;

    #[derive(Debug)]
    struct Context {
        cu_ctx: *const u8,
        num_streams: usize,
        event_tracking: bool,
        error_state: u32,
    }

    #[derive(Debug)]
    struct Stream {
        cu_stream: *const u8,
        ctx: Context,
        owned: bool,
    }

    fn stream(num_streams: usize, event_tracking: bool) -> Stream {
        let ctx = Context { cu_ctx: 0xabc0 as _, num_streams, event_tracking, error_state: 0 };
        Stream { cu_stream: 0x5f00 as _, ctx, owned: true }
    }

    #[test]
    fn fields_are_read_up_to_the_stop() {
        let head = Head::of(&stream(1, true), Some("ctx"));
        assert_eq!(head.field("cu_stream").and_then(hex), Some(0x5f00));
        assert_eq!(head.field("owned"), None);
        assert_eq!(Head::of(&stream(1, true), None).field("owned"), Some("true"));
    }

    #[test]
    fn tracking_needs_both_the_flag_and_a_stream() {
        for (streams, flag, tracks) in [(3, true, true), (0, true, false), (3, false, false)] {
            let head = Head::of(&stream(streams, flag), Some("error_state"));
            assert_eq!(read_context(&head), Some((0xabc0, tracks)));
        }
    }

    #[test]
    fn a_value_that_was_cut_short_is_not_read() {
        let head = Head::of(&format_args!("cu_stream: 0x5f"), None);
        assert_eq!(head.field("cu_stream"), None);
    }
}
