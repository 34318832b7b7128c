//! What checked mode has found in one store.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::warn::warn;
use crate::backend::inspect::{Finding, Inspector};
use crate::process::{PerProcess, at_exit, check_running};
use crate::residency::Residency;
use crate::stats::{Allocation, Damage, Owner};
use crate::sync::unmodelled::{AtomicU32, Mutex, OnceLock};
use crate::sync::{Backoff, Ordering};

/// A bug in a loop would otherwise fill the terminal, and memory.
const MOST: usize = 100;
/// How long the exit waits for the kernels of the program's last frees.
const EXIT_GRACE: Duration = Duration::from_millis(200);

/// Those with an inspector, whose findings arrive in their own time.
static CHECKERS: PerProcess<Mutex<Vec<Weak<Checker>>>> = PerProcess::new();

type Holder = (Owner, Option<&'static str>);

pub(crate) struct Checker {
    residency: Residency,
    /// `None` for host memory, which the CPU inspects.
    pub inspector: Option<Box<dyn Inspector>>,
    /// How many threads are inspecting live blocks. Meanwhile a freed block must keep its guards.
    audits: AtomicU32,
    holders: Mutex<Holders>,
    book: Mutex<Book>,
    /// Has the freed blocks inspected that no drop could launch a kernel for.
    pub last_look: OnceLock<Arc<dyn Fn() + Send + Sync>>,
    /// When the exit stops waiting for their streams.
    pub exit_deadline: OnceLock<Instant>,
}

#[derive(Default)]
struct Holders {
    all: Vec<Holder>,
    numbers: HashMap<Holder, usize>,
}

#[derive(Default)]
struct Book {
    all: Vec<Damage>,
    /// Since the last `take_new`.
    new: Vec<Damage>,
}

/// Lasts while live blocks are being inspected.
pub(crate) struct Audit<'a>(&'a Checker);

impl Checker {
    pub(super) fn new(residency: Residency, inspector: Option<Box<dyn Inspector>>) -> Arc<Self> {
        let (audits, holders, book, last_look, exit_deadline) = Default::default();
        let checker = Arc::new(Self {
            residency,
            inspector,
            audits,
            holders,
            book,
            last_look,
            exit_deadline,
        });
        if checker.inspector.is_some() {
            let mut checkers = CHECKERS.get().lock();
            checkers.retain(|checker| checker.strong_count() > 0);
            checkers.push(Arc::downgrade(&checker));
            // Each time, so that it runs before the exit handler of this inspector's driver.
            at_exit(collect_at_exit);
        }
        checker
    }

    /// The number that stands for a block's owner and tag in a job.
    pub(crate) fn holder(&self, block: &Allocation) -> usize {
        let Holders { all: holders, numbers } = &mut *self.holders.lock();
        *numbers.entry((block.owner.clone(), block.tag)).or_insert_with_key(|holder| {
            holders.push(holder.clone());
            holders.len() - 1
        })
    }

    pub(crate) fn audit(&self) -> Audit<'_> {
        self.audits.fetch_add(1, Ordering::SeqCst);
        Audit(self)
    }

    pub(crate) fn is_in_audit(&self) -> bool {
        self.audits.load(Ordering::SeqCst) > 0
    }

    /// Takes in what the kernels have found so far.
    pub(crate) fn collect(&self) {
        if let Some(inspector) = &self.inspector
            && check_running().is_ok()
        {
            self.note(|| inspector.collect());
        }
    }

    pub(crate) fn note(&self, findings: impl FnOnce() -> Vec<Finding>) {
        let describe = |Finding { job, first, count }| {
            let (owner, tag) = self.holders.lock().all.get(job.holder).cloned()?;
            let allocation = Allocation {
                address: job.address as u64,
                requested_bytes: job.len,
                reserved_bytes: job.front + job.len + job.back,
                residency: self.residency,
                owner,
                tag,
            };
            let offset = first.wrapping_sub(job.address) as isize;
            Some(Damage { allocation, offset, bytes: count, was_being_read: false })
        };
        self.add(|| findings().into_iter().filter_map(describe).collect());
    }

    /// It is fetched under the lock, so that none is out of sight of another thread's `take_new`.
    pub(super) fn add(&self, damage: impl FnOnce() -> Vec<Damage>) {
        let mut book = self.book.lock();
        let known = book.all.len();
        for damage in damage() {
            let Book { all, new } = &mut *book;
            for list in [all, new].into_iter().filter(|list| list.len() < MOST) {
                list.push(damage.clone());
            }
        }
        let news = book.all[known..].to_vec();
        drop(book);
        news.iter().for_each(|damage| warn(format_args!("{damage}")));
        if known < MOST && known + news.len() == MOST {
            warn(format_args!("further damage to {} memory is not shown", self.residency));
        }
    }

    pub(crate) fn all(&self) -> Vec<Damage> {
        self.collect();
        self.book.lock().all.clone()
    }

    pub(crate) fn take_new(&self) -> Vec<Damage> {
        self.collect();
        std::mem::take(&mut self.book.lock().new)
    }
}

impl Drop for Checker {
    fn drop(&mut self) {
        self.collect();
    }
}

impl Drop for Audit<'_> {
    fn drop(&mut self) {
        self.0.audits.fetch_sub(1, Ordering::SeqCst);
    }
}

extern "C" fn collect_at_exit() {
    let checkers = std::mem::take(&mut *CHECKERS.get().lock());
    let mut backoff = Backoff::new(EXIT_GRACE);
    for checker in checkers.iter().filter_map(Weak::upgrade) {
        _ = checker.exit_deadline.set(Instant::now() + EXIT_GRACE);
        checker.last_look.get().filter(|_| check_running().is_ok()).inspect(|look| look());
        let is_busy = || checker.inspector.as_ref().is_some_and(|it| it.backlog() > 0);
        while check_running().is_ok() && is_busy() && backoff.pause() {}
        checker.collect();
    }
}
