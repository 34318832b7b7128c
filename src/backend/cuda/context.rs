//! A context of the driver's, and what keeps it alive.

use std::ffi::c_int;
use std::sync::Arc;

use super::api::{Api, Entered, Handle};
use crate::error::{Error, Result};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;

pub(crate) struct Context {
    pub api: &'static Api,
    pub handle: Handle,
    pub device: c_int,
    pub ordinal: usize,
    id: Option<u64>,
    /// Once it is set, the handle must not reach the driver.
    is_destroyed: AtomicBool,
    /// Whether the pool is told when the context ends, and so need not keep asking.
    is_watched: bool,
    /// `None` only while dropping.
    owner: Option<Box<dyn Send + Sync>>,
}

/// One reference to a device's primary context.
struct Retained(&'static Api, c_int);

impl Context {
    /// The context lasts as long as `owner` does, which is dropped with the context current.
    pub(crate) fn new(
        api: &'static Api,
        handle: Handle,
        device: c_int,
        ordinal: usize,
        owner: impl Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            api,
            handle,
            device,
            ordinal,
            id: api.context_id(handle),
            is_destroyed: false.into(),
            is_watched: false,
            owner: Some(Box::new(owner)),
        })
    }

    /// A context of the program's, which may end at any call that the interposer sees.
    pub(crate) fn watched(api: &'static Api, handle: Handle, ordinal: usize) -> Arc<Self> {
        let mut new = Self::new(api, handle, ordinal as c_int, ordinal, ());
        Arc::get_mut(&mut new).expect("it is new").is_watched = true;
        new
    }

    /// A device's primary context, which is made if nobody has it.
    pub(crate) fn primary(ordinal: usize) -> Result<Arc<Self>> {
        let api = Api::load()?;
        let count = api.device_count();
        if ordinal >= count {
            return Err(Error::NoDevice { ordinal, count });
        }
        let (_relaxed, mut device, mut handle) = (api.relax()?, 0, 0);
        // SAFETY: these only write the handles.
        unsafe {
            api.cuDeviceGet(&mut device, ordinal as c_int)?;
            api.cuDevicePrimaryCtxRetain(&mut handle, device)?;
        }
        Ok(Self::new(api, handle, device, ordinal, Retained(api, device)))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        (self.handle, self.id) == (other.handle, other.id)
    }

    /// Whether `cudaDeviceReset` has ended the context, or the program has destroyed it. Its work is then
    /// over, and its streams, events and segments are gone. Its pages are not, and its handle may name the
    /// next context.
    #[inline]
    pub(crate) fn was_reset(&self) -> bool {
        self.is_destroyed.load(Ordering::Acquire) || !self.is_watched && self.has_new_id()
    }

    #[inline]
    fn has_new_id(&self) -> bool {
        self.id.is_some()
            && self.api.check_usable().is_ok()
            && self.api.context_id(self.handle) != self.id
    }

    /// For a watched context, after a call that may have reset it. Returns whether it has ended.
    pub(crate) fn look_for_reset(&self) -> bool {
        (!self.was_reset() && self.has_new_id()).then(|| self.on_destroyed());
        self.was_reset()
    }

    pub(crate) fn on_destroyed(&self) {
        self.is_destroyed.store(true, Ordering::Release);
    }

    /// Pages can be given back with no context current.
    pub(crate) fn enter(&self) -> Result<Entered> {
        match self.is_destroyed.load(Ordering::Acquire) {
            true => self.api.relax(),
            false => self.api.enter(self.handle),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.api.drop_in(self.handle, self.owner.take());
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this gives back the reference that `primary` took.
        _ = unsafe { self.0.cuDevicePrimaryCtxRelease_v2(self.1) };
    }
}
