//! Calls that the machine fails on the program's orders, and the errors that these excuse.

use std::sync::{Arc, Mutex, MutexGuard};

use stratapool::{Call, Error, Sim, SimFault};

use super::ops::Outage;
use super::world::World;

const OUT_OF_MEMORY: u32 = 2;
const INVALID_HANDLE: u32 = 400;
const ILLEGAL_ADDRESS: u32 = 700;
const CAPTURE_UNSUPPORTED: u32 = 900;

pub struct Faults(Arc<Mutex<Log>>);

#[derive(Default)]
pub struct Log {
    pub outage: Option<Outage>,
    /// Whether a call has failed in the current step.
    pub struck: bool,
    /// Whether a call has ever failed without which memory cannot be shown idle, or given back.
    pub may_have_lost_memory: bool,
    /// Whether addresses were ever refused, so that segments may stand in for pages.
    pub has_lacked_addresses: bool,
    /// The copies that were queued.
    pub copies: usize,
}

impl Faults {
    pub fn of(sim: &Sim) -> Self {
        let log = Arc::<Mutex<Log>>::default();
        let hooked = log.clone();
        sim.intercept(move |call| hooked.lock().unwrap().decide(call));
        Self(log)
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap()
    }
}

impl Log {
    fn decide(&mut self, call: Call) -> Result<(), SimFault> {
        use Call::*;
        match self.outage.as_mut().filter(|outage| call.manages_memory() || !outage.memory_only) {
            Some(Outage { after: after @ 1.., .. }) => *after -= 1,
            Some(Outage { calls: calls @ 1.., fault, .. }) => {
                *calls -= 1;
                self.struck = true;
                self.may_have_lost_memory |= matches!(
                    call,
                    CreateEvent | RecordEvent | QueryEvent | WaitOnStream | ReleasePage
                );
                self.has_lacked_addresses |= call == ReserveAddresses;
                return Err(*fault);
            }
            _ => {}
        }
        self.copies += usize::from(call == Copy);
        Ok(())
    }
}

impl World {
    /// `None` if the call failed with good reason. It panics at any other error.
    #[track_caller]
    pub fn excuse<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        let Log { struck, may_have_lost_memory, .. } = *self.faults.log();
        match outcome {
            Ok(answer) => return Some(answer),
            Err(Error::Driver { code: OUT_OF_MEMORY | ILLEGAL_ADDRESS, .. }) if struck => {}
            // An earlier fence of the block failed.
            Err(Error::Driver { code: INVALID_HANDLE, .. }) if may_have_lost_memory => {}
            // The block's earlier work is on a stream that is capturing now.
            Err(Error::Driver { code: CAPTURE_UNSUPPORTED, .. }) if self.capture.is_some() => {}
            Err(error) => panic!("a valid call failed: {error}"),
        }
        None
    }
}
