//! The thread that wakes futures when their fences have passed.
//!
//! A driver callback would not do. It holds up its stream, never runs after a fault, and may make no
//! CUDA call, which nobody can promise of an executor's waker. So one thread polls. It starts when a
//! future is first pending, and ends when none has been for a while.
#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::backend::{Fence, about_to_poll};
use crate::error::Result;
use crate::process::{PerProcess, before_exit, sleep_precisely};
use crate::sync::unmodelled::{Condvar, Mutex};

/// The pause between rounds is this share of the time since the latest watch began, within these bounds.
/// So a short transfer is noticed at once, and a long one costs little CPU time.
const PAUSE_SHARE: u32 = 512;
const PAUSE: (Duration, Duration) = (Duration::from_micros(5), Duration::from_millis(1));
const LINGER: Duration = Duration::from_secs(1);

/// The inbox, and the signal that something has arrived in it.
static MAIL: PerProcess<(Mutex<Inbox>, Condvar)> = PerProcess::new();

#[derive(Default)]
struct Inbox {
    new: Vec<Weak<Entry>>,
    has_thread: bool,
}

struct Entry {
    fence: Fence,
    waker: Waker,
}

/// Has a waker woken once a fence has passed or failed, unless this is dropped first.
pub(crate) struct WakeUp {
    _entry: Arc<Entry>,
}

impl WakeUp {
    pub(crate) fn new(fence: Fence, waker: Waker) -> Self {
        let entry = Arc::new(Entry { fence, waker });
        let (inbox, arrived) = MAIL.get();
        let mut inbox = inbox.lock();
        if !inbox.has_thread {
            let started = std::thread::Builder::new().name("stratapool-wake".into()).spawn(watch);
            inbox.has_thread = started.is_ok();
        }
        if inbox.has_thread {
            inbox.new.push(Arc::downgrade(&entry));
            arrived.notify_all();
        } else {
            // With no thread, the executor has to do the polling.
            drop(inbox);
            entry.waker.wake_by_ref();
        }
        Self { _entry: entry }
    }
}

/// Ends once the fence has passed or failed.
pub(crate) async fn passed(fence: Fence) -> Result<()> {
    let mut _wake_up = None;
    std::future::poll_fn(|context| {
        let _polling = about_to_poll();
        if fence.has_passed()? {
            return Poll::Ready(Ok(()));
        }
        _wake_up = Some(WakeUp::new(fence.clone(), context.waker().clone()));
        Poll::Pending
    })
    .await
}

fn watch() {
    sleep_precisely();
    let (mut watched, mut latest) = (Vec::<Weak<Entry>>::new(), Instant::now());
    let (inbox, arrived) = MAIL.get();
    loop {
        let mut inbox = inbox.lock();
        if inbox.new.is_empty() {
            let pause = (latest.elapsed() / PAUSE_SHARE).clamp(PAUSE.0, PAUSE.1);
            inbox = arrived.wait_for(inbox, if watched.is_empty() { LINGER } else { pause });
        }
        if !inbox.new.is_empty() {
            watched.append(&mut inbox.new);
            latest = Instant::now();
        } else if watched.is_empty() {
            inbox.has_thread = false;
            return;
        }
        drop(inbox);
        // One executor's panic must not strand the futures of the others.
        watched.retain(|entry| catch_unwind(AssertUnwindSafe(|| poll(entry))).unwrap_or(false));
    }
}

/// Returns whether the entry is still waiting. If not, its future finds out why when it is polled.
fn poll(entry: &Weak<Entry>) -> bool {
    let Some(entry) = entry.upgrade() else { return false };
    let _polling = about_to_poll();
    let passed = before_exit(|| entry.fence.has_passed());
    let is_waiting = passed == Ok(Ok(false));
    if !is_waiting {
        entry.waker.wake_by_ref();
    }
    is_waiting
}
