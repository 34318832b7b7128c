//! The program's captures, which the pool's own calls must keep clear of.

use super::abi::{Answer, Call, SUCCESS, Status};
use super::contexts::Owner;
use super::default_pool::on_graph_captured;
use super::library::api;
use crate::backend::RawStream;
use crate::backend::cuda::{Handle, change_captures, may_be_capturing, unless_capturing};
use crate::sync::unmodelled::Mutex;

/// The stream that each capture began on, and its context.
type Origin = (RawStream, Option<&'static Owner>);

static UNDER_WAY: Mutex<Vec<Origin>> = Mutex::new(Vec::new());

fn name(stream: Handle) -> RawStream {
    let is_per_context = stream == RawStream::PER_THREAD;
    let context = api().filter(|_| is_per_context).and_then(|api| api.current_context().ok());
    RawStream::new(context.unwrap_or(0), stream)
}

pub(super) fn begin(call: &Call<impl Fn() -> Status>, stream: Handle) -> Answer {
    let stream = call.stream(stream);
    let owner = Owner::of_stream(stream);
    owner.inspect(|owner| owner.count_captures(1));
    let status = change_captures(|| {
        let status = call.forward();
        (status, isize::from(status == SUCCESS))
    });
    match status {
        SUCCESS => UNDER_WAY.lock().push((name(stream), owner)),
        _ => _ = owner.map(|owner| owner.count_captures(-1)),
    }
    Some(status)
}

/// A capture that has failed ends with an error, and so does a call that ends none.
pub(super) fn end(call: &Call<impl Fn() -> Status>, stream: Handle) -> Answer {
    let (stream, status) = (name(call.stream(stream)), change_captures(|| (call.forward(), 0)));
    if !may_be_capturing(stream.handle) {
        forget(|(origin, _)| *origin == stream);
        Owner::of_stream(stream.handle)
            .filter(|_| status == SUCCESS)
            .inspect(|it| on_graph_captured(it));
    }
    Some(status)
}

/// A stream that waits for a captured event joins that capture.
pub(super) fn wait_for_event(call: &Call<impl Fn() -> Status>) -> Answer {
    unless_capturing(|| ()).is_none().then(|| change_captures(|| (call.forward(), 0)))
}

/// Ends the capture that began on a stream which is about to be destroyed.
pub(super) fn abandon(stream: Handle) {
    let is_its = |(origin, _): &Origin| origin.handle == stream && origin.thread.is_none();
    if let Some(api) = api().filter(|_| UNDER_WAY.lock().iter().any(is_its)) {
        let mut graph = 0;
        // SAFETY: the program has named the stream, and wants no graph.
        let mut end = || unsafe {
            api.cuStreamEndCapture(stream, &mut graph).and_then(|()| api.cuGraphDestroy(graph))
        };
        _ = change_captures(|| (end(), 0));
        forget(is_its);
    }
}

pub(super) fn on_context_ended(ended: &Owner) {
    forget(|(_, owner)| owner.is_some_and(|owner| std::ptr::eq(owner, ended)));
}

fn forget(is_over: impl Fn(&Origin) -> bool) {
    let over: Vec<_> = UNDER_WAY.lock().extract_if(.., |origin| is_over(origin)).collect();
    for (_, owner) in over {
        change_captures(|| ((), -1));
        owner.inspect(|owner| owner.count_captures(-1));
    }
}
