//! Whether a stream's next work runs, or goes into a graph.

use std::sync::Arc;

use crate::backend::{Capture, Driver, Graph, RawStream};
use crate::error::{Error, Result, code};

pub(crate) struct Destination(pub(super) Option<Arc<Graph>>);

impl Destination {
    pub(crate) const BLOCKED: Error = Error::Driver {
        call: "using a stream that a capture blocks",
        code: code::CAPTURE_UNSUPPORTED,
    };
    const OVERTAKEN: Error = Error::Driver {
        call: "using a stream while its capture begins or ends",
        code: code::CAPTURE_UNSUPPORTED,
    };

    /// `None` if the driver would refuse work now.
    pub(crate) fn of(driver: &dyn Driver, stream: RawStream) -> Result<Option<Self>> {
        Ok(match driver.capture(stream)? {
            Capture::Off => Some(Self(None)),
            Capture::On(graph) => Some(Self(Some(graph))),
            Capture::Blocked => None,
        })
    }

    pub(crate) fn capture(&self) -> Option<u64> {
        self.0.as_ref().map(|graph| graph.id)
    }

    /// Fails if another thread has begun or ended a capture since: nobody then knows where the work
    /// went, and to query its fence could break that capture.
    pub(crate) fn confirm(&self, driver: &dyn Driver, stream: RawStream) -> Result<()> {
        let is_unchanged = stream.handle == RawStream::LEGACY // it never captures
            || match Self::of(driver, stream)? {
                Some(now) => now.capture() == self.capture(),
                // The capture has failed, and none of its work will run.
                None => self.0.is_some(),
            };
        if is_unchanged { Ok(()) } else { Err(Self::OVERTAKEN) }
    }
}
