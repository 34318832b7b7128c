//! Entry points that no real driver has, for tests that steer this one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use stratapool::__sim::Work;

use crate::abi::{Out, TOLERATES_MISUSE, entry_points};
use crate::driver::driver;

entry_points! {
    /// Keeps a stream busy until `simRelease`, or until the host blocks for it.
    fn simHold(stream: usize) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        let opens = [driver.controls.released.clone(), driver.controls.host_waits.clone()];
        let hold = Work::Spin(Arc::new(move |_| opens.iter().any(|flag| flag.load(Relaxed))));
        driver.submit(stream, Some(hold)).map(drop)
    }

    /// Ends every hold, and runs the queued work.
    fn simRelease() {
        let mut driver = driver()?;
        std::mem::take(&mut driver.controls.released).store(true, Relaxed);
        let ends = driver.machine.ends(|_| true);
        driver.run(&ends).map(drop)
    }

    /// Has the next record of an event fail for want of memory.
    fn simFailNextRecord() {
        driver().map(|mut driver| driver.controls.fails_next_record = true)
    }

    /// Has each later misuse fail as an invalid value, for a test of what a wrong program is told.
    fn simTolerateMisuse() {
        TOLERATES_MISUSE.store(true, Relaxed);
        Ok(())
    }

    fn simContextsStarted(count: Out<u32>) {
        count.set(driver()?.controls.contexts_started)
    }
}
