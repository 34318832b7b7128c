//! One device of the simulated machine, and how calls to it are counted.

use std::sync::Arc;

use super::machine::Machine;
use super::state::{Kernel, Mark, Work};
use crate::backend::{Call, CallLog, RawStream};
use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct Device {
    pub machine: Arc<Machine>,
    pub ordinal: usize,
    pub log: Arc<CallLog>,
}

impl Device {
    pub(super) fn first(capacity: usize) -> Self {
        Self { machine: Arc::new(Machine::new(capacity)), ordinal: 0, log: Arc::default() }
    }

    pub(super) fn sibling(&self, ordinal: usize) -> Self {
        Self { ordinal, ..self.clone() }
    }

    /// Counts a call, and makes it unless the hook says otherwise.
    pub(super) fn call<R>(&self, call: Call, make: impl FnOnce() -> Result<R>) -> Result<R> {
        self.log.note(call, || {
            self.machine.fork_epoch.check()?;
            let hook = self.machine.hook.read().clone();
            match hook.map_or(Ok(()), |hook| hook(call)) {
                Ok(()) => make(),
                Err(fault) => Err(Error::Driver { call: "a simulated call", code: fault.code() }),
            }
        })
    }

    /// The same for a call on a stream, which must not meet another thread's capture.
    pub(super) fn call_on<R>(
        &self,
        stream: RawStream,
        call: Call,
        make: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let began = self.machine.fork_epoch.check().map_or(0, |()| self.machine.lock().now());
        self.call(call, || {
            self.machine.lock().check_race(stream.into(), began);
            make()
        })
    }

    pub(super) fn queue(&self, stream: RawStream, kernel: Kernel) -> Result<Mark> {
        self.machine.lock().submit(stream.into(), Some(Work::Run(kernel)))
    }
}
