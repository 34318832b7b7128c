//! What one backend knows: its own context, and the others whose streams use its blocks.

use std::any::Any;
use std::sync::Arc;

use super::api::{Api, Handle};
use super::capture::Graphs;
use super::clock::Clock;
use super::context::Context;
use super::event::EventCache;
use super::inspect::SpareKits;
use crate::backend::{CallLog, Driver, RawStream};
use crate::error::{Error, Result};
use crate::list::GrowingList;
use crate::sync::unmodelled::{AtomicUsize, OnceLock};

/// A library whose stream objects the backend takes, without knowing their type.
pub(crate) trait Frontend: Any + Send + Sync {
    /// As [`Driver::identify`]. It has `device` [meet](Device::meet) the stream's context.
    fn identify(&self, device: &Device, stream: &dyn Any) -> Result<RawStream>;
}

pub(crate) struct Device {
    /// It comes first, so that whatever it holds of the context goes before the context's owner.
    pub frontend: OnceLock<Box<dyn Frontend>>,
    /// The address of the frontend's context object, to know it again without a call.
    pub frontend_address: AtomicUsize,
    pub context: Arc<Context>,
    pub api: &'static Api,
    pub log: Arc<CallLog>,
    pub(super) capacity: usize,
    pub(super) clock: Clock,
    pub(super) graphs: Graphs,
    pub(super) spare_kits: SpareKits,
    /// The device's own come first. An event must belong to the context of its stream.
    events: GrowingList<ContextEvents>,
}

/// The events for the streams of one context.
pub(crate) struct ContextEvents {
    pub plain: Arc<EventCache>,
    /// The frontend's own kind, if it records some itself.
    pub of_frontend: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl ContextEvents {
    fn serve(&self, context: Handle) -> bool {
        self.plain.context.handle == context && !self.plain.context.was_reset()
    }
}

impl Device {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let (api, log, mut capacity) = (context.api, Arc::default(), 0);
        // SAFETY: it only writes the size.
        unsafe { api.cuDeviceTotalMem_v2(&mut capacity, context.device) }?;
        let (clock, events) = (Clock::new(EventCache::new(&context, &log)), GrowingList::new());
        let (frontend, frontend_address, graphs, spare_kits) = Default::default();
        let device = Self {
            frontend,
            frontend_address,
            context,
            api,
            log,
            capacity,
            clock,
            graphs,
            spare_kits,
            events,
        };
        device.add_events(device.context.handle, || device.context.clone());
        Ok(device)
    }

    /// Fails for another backend's driver.
    pub(crate) fn of(driver: &dyn Driver) -> Result<&Self> {
        (driver as &dyn Any).downcast_ref().ok_or(Error::WrongContext)
    }

    /// Prepares for the streams of the context with this handle, which `hold` keeps alive if it is new.
    #[inline]
    pub(crate) fn meet(&self, handle: Handle, hold: impl Fn() -> Arc<Context>) -> Result<()> {
        if handle != self.context.handle {
            self.api.check_usable()?;
            self.add_events(handle, hold);
        }
        Ok(())
    }

    fn add_events(&self, handle: Handle, hold: impl Fn() -> Arc<Context>) {
        let new = || ContextEvents {
            plain: EventCache::new(&hold(), &self.log),
            of_frontend: OnceLock::new(),
        };
        self.events.find_or_add(|events| events.serve(handle), new);
    }

    /// Whether a stream of another context may be using this one's memory.
    pub(crate) fn has_peers(&self) -> bool {
        self.events.iter().nth(1).is_some()
    }

    /// Its own, and those that it has met.
    pub(super) fn contexts(&self) -> impl Iterator<Item = &Arc<Context>> {
        self.events.iter().map(|events| &events.plain.context).filter(|it| !it.was_reset())
    }

    pub(crate) fn events_of(&self, context: Handle) -> Result<&ContextEvents> {
        let own = self.events.iter().next().filter(|_| context == self.context.handle);
        let found = own.or_else(|| self.events.iter().find(|events| events.serve(context)));
        found.ok_or(Error::WrongContext)
    }
}
