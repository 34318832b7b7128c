//! Loom models of the caches' lock, which the pool's own models replace with a mutex.
//!
//! `membarrier` and its light counterpart are modelled as the two full barriers that they amount to.
#![cfg(loom)]

#[path = "../src/sync/spin.rs"]
mod spin;

use std::sync::Arc;

use loom::cell::Cell;
use loom::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use loom::thread;

use spin::SpinLock;

mod spin_wait {
    pub fn wait_until(mut is_over: impl FnMut() -> bool) {
        while !is_over() {
            loom::thread::yield_now();
        }
    }
}

mod bias {
    use std::cell::Cell;

    use loom::sync::atomic::{AtomicUsize, Ordering, fence};

    #[derive(Default)]
    pub struct BiasSlot {
        pub inside: AtomicUsize,
    }

    loom::thread_local!(static MINE: Cell<Option<&'static BiasSlot>> = Cell::new(None));

    pub fn take() {
        MINE.with(|mine| mine.set(Some(Box::leak(Box::default()))));
    }

    pub fn mine() -> Option<&'static BiasSlot> {
        MINE.with(Cell::get)
    }

    pub fn has_barrier() -> bool {
        true
    }

    pub fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub fn barrier_on_all_threads() {
        fence(Ordering::SeqCst);
    }
}

/// Loom reports any two accesses to the cell that the lock has not ordered.
struct Count(Cell<u32>);

impl Count {
    fn increment(&self) {
        self.0.set(self.0.get() + 1);
    }
}

type Lock = Arc<SpinLock<Count>>;

/// A lock that is biased to this thread.
fn biasing() -> Lock {
    let lock = Arc::new(SpinLock::new(Count(Cell::new(0))));
    (0..2).for_each(|_| drop(lock.lock()));
    let guard = lock.lock();
    assert_ne!(bias::mine().unwrap().inside.load(Ordering::Relaxed), 0, "it took the latch");
    drop(guard);
    lock
}

fn spawn<R: 'static>(lock: &Lock, run: fn(&Lock) -> R) -> thread::JoinHandle<R> {
    let lock = lock.clone();
    thread::spawn(move || run(&lock))
}

fn model(run: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        bias::take();
        run();
    });
}

#[test]
fn the_owner_against_a_thread_that_then_earns_the_bias() {
    model(|| {
        let lock = biasing();
        let other = spawn(&lock, |lock| {
            bias::take();
            (0..4).for_each(|_| lock.lock().increment());
        });
        (0..2).for_each(|_| lock.lock().increment());
        other.join().unwrap();
        assert_eq!(lock.lock().0.get(), 6);
    });
}

#[test]
fn the_owner_against_a_try_and_then_a_wait() {
    model(|| {
        let lock = biasing();
        let other = spawn(&lock, |lock| {
            let tried = lock.try_lock().map(|count| count.increment()).is_some();
            lock.lock().increment();
            u32::from(tried)
        });
        (0..2).for_each(|_| lock.lock().increment());
        let tried = other.join().unwrap();
        assert_eq!(lock.lock().0.get(), 3 + tried);
    });
}

#[test]
fn an_owner_that_holds_two_locks() {
    model(|| {
        let (outer, inner) = (biasing(), biasing());
        let locks = [outer.clone(), inner.clone()];
        let other = thread::spawn(move || locks.iter().for_each(|lock| lock.lock().increment()));
        let held = outer.lock();
        inner.lock().increment();
        held.increment();
        drop(held);
        other.join().unwrap();
        assert_eq!([outer, inner].map(|lock| lock.lock().0.get()), [2, 2]);
    });
}

#[test]
fn waits_for_the_latch_are_counted_up_to_the_bound() {
    model(|| {
        let (lock, waits) = (biasing(), Arc::new(AtomicUsize::new(0)));
        let contend = {
            let (lock, waits) = (lock.clone(), waits.clone());
            move || (0..2).for_each(|_| lock.lock_counting(&waits, 1).increment())
        };
        let other = thread::spawn(contend);
        (0..2).for_each(|_| lock.lock().increment());
        other.join().unwrap();
        assert_eq!(lock.lock().0.get(), 4);
        assert!(waits.load(Ordering::Relaxed) <= 1);
    });
}
