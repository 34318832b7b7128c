//! For tests of what does and does not wait.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use stratapool::prelude::*;

use crate::common::*;

/// In segments, growth would wait for a held stream.
pub fn warm_pool<R: Rig>(rig: &R, stream: &Stream<R>) -> Pool<R::Backend> {
    let pool = rig.pool();
    pool.pinned().reserve(4 * MIB).unwrap();
    pool.device(stream).reserve(4 * MIB).unwrap();
    pool.warm_up(stream).unwrap();
    pool
}

#[derive(Default)]
pub struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Wakes {
    pub fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn finish<T>(self: &Arc<Self>, future: &mut (impl Future<Output = T> + Unpin)) -> T {
        eventually("the wake", || self.count() > 0);
        let Poll::Ready(output) = self.poll(future) else { panic!("woken too early") };
        output
    }
}
