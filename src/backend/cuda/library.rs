//! The driver's shared library.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;

use libloading::Library;

use crate::error::{Error, Result};

/// The bare name comes last, since it is often the toolkit's stub.
pub(crate) const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

thread_local!(static IS_RESOLVING: Cell<bool> = const { Cell::new(false) });

/// Loads the driver for good.
pub(super) fn load() -> Result<&'static Library> {
    // SAFETY: the driver's initialisers are safe to run.
    let library = NAMES.iter().find_map(|&name| unsafe { Library::new(name) }.ok());
    let missing = || Error::NoDriver(format!("{} cannot be loaded", NAMES[0]).into());
    Ok(Box::leak(Box::new(library.ok_or_else(missing)?)))
}

/// The driver's own function of this name, even where the pool stands in for it.
pub(crate) fn resolve(library: &Library, name: &str) -> Option<NonNull<c_void>> {
    IS_RESOLVING.set(true);
    // SAFETY: only the address is taken.
    let found = unsafe { library.get::<*mut c_void>(name) }.map(|address| *address);
    IS_RESOLVING.set(false);
    NonNull::new(found.ok()?)
}

/// Whether the `dlsym` that this thread is in was called by [`resolve`].
pub(crate) fn is_resolving() -> bool {
    IS_RESOLVING.get()
}
