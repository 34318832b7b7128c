//! When queued work runs: as late as it can, so that a missing fence gives wrong bytes.
//!
//! Work runs when the host asks about it or waits for it, or else once it has been queued for a while.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use stratapool::__sim::Position;

use crate::driver::{Driver, Locked, relock};
use crate::objects::run_destructors;
use crate::status::{Result, forbid};

/// Work that nobody asks about stays queued for at least this long.
const PATIENCE: Duration = Duration::from_millis(20);
/// A kernel that spins gives no signal when it can end, so a waiting host tries it this often.
const POLL: Duration = Duration::from_micros(100);
const DEADLOCK: Duration = Duration::from_secs(60);

impl Driver {
    /// Runs the work before the positions as far as it can go, and says whether that was all of it.
    pub fn run(&mut self, ends: &[Position]) -> Result<bool> {
        let complaints = self.machine.table().misuses.len();
        let may_touch_shares = !self.shares.all.is_empty()
            && ends.iter().any(|&end| !self.machine.advance(end, false));
        if may_touch_shares {
            self.merge_shares()?;
        }
        let unfinished = ends.iter().filter(|&&end| !self.machine.advance(end, true)).count();
        if may_touch_shares {
            self.merge_shares()?;
        }
        self.has_faulted |= self.machine.table().misuses.len() > complaints;
        self.check_fault().map(|()| unfinished == 0)
    }
}

impl Locked {
    /// Blocks until the work before the positions has run. Other threads can call meanwhile.
    pub fn wait(mut self, ends: &[Position]) -> Result<Self> {
        let started = Instant::now();
        while !self.run_for_host(ends)? {
            drop(self);
            forbid(started.elapsed() > DEADLOCK, "the host waited for a minute")?;
            sleep(POLL);
            self = relock();
        }
        // The driver's own pools give memory back when the host synchronises.
        for pool in Vec::from_iter(self.pools.all.keys().copied()) {
            let keep = self.pools.get(pool)?.release_threshold as usize;
            self.trim_pool(pool, keep)?;
        }
        Ok(self)
    }

    /// What the blocking form of a copy or a fill does after it has queued its work.
    pub fn wait_for_null_stream(mut self) -> Result {
        let stream = self.stream(0)?;
        let mark = self.submit(stream, None)?;
        let end = self.positions(&[mark])?;
        self.wait(&end).map(drop)
    }

    fn run_for_host(&mut self, ends: &[Position]) -> Result<bool> {
        self.controls.host_waits.store(true, Relaxed);
        let outcome = self.run(ends);
        self.controls.host_waits.store(false, Relaxed);
        outcome
    }
}

/// A program may wait for the GPU with no call, by watching pinned memory or for a host function.
pub fn run_in_background() {
    let work = || {
        let mut ends = Vec::new();
        loop {
            sleep(PATIENCE);
            let mut driver = relock();
            if driver.run(&ends).is_err() {
                return;
            }
            ends = driver.machine.ends(|_| true);
            drop(driver);
            run_destructors();
        }
    };
    std::thread::Builder::new().name("sim-driver".into()).spawn(work).expect("a thread starts");
}
