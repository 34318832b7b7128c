//! The driver that the program has loaded, and its own entry points.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;

use libloading::Library;
use once_cell::race::OnceBox;

use super::abi::{SUCCESS, Status};
use crate::backend::cuda::{Api, Handle, library};
use crate::process::check_running;
use crate::sync::Ordering;

/// It never loads the driver. It takes no lock, since the loader may hold its own meanwhile.
fn loaded() -> Option<&'static Library> {
    const IF_LOADED: c_int = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    static LIBRARY: OnceBox<Library> = OnceBox::new();
    // SAFETY: this runs no initialiser.
    let open = |&name| unsafe { libloading::os::unix::Library::open(Some(name), IF_LOADED) }.ok();
    let find = || library::NAMES.iter().find_map(open).map(|it| Box::new(it.into())).ok_or(());
    LIBRARY.get_or_try_init(find).ok()
}

/// One of the driver's functions.
pub(super) struct Original {
    pub name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Original {
    pub(super) const fn named(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// `None` if no driver is loaded, or it has no such function.
    #[inline]
    pub(super) fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Ordering::Acquire)).or_else(|| self.resolve())
    }

    #[cold]
    fn resolve(&self) -> Option<NonNull<c_void>> {
        let found = library::resolve(loaded()?, self.name)?;
        self.address.store(found.as_ptr(), Ordering::Release);
        Some(found)
    }
}

/// The driver, once the program has started it and until it exits. To start it any earlier would fix
/// `CUDA_VISIBLE_DEVICES` too soon, and spoil it for a forked child.
#[inline]
pub(super) fn api() -> Option<&'static Api> {
    Api::loaded().or_else(|| {
        check_running().ok()?;
        static GET_CURRENT: Original = Original::named("cuCtxGetCurrent");
        type GetCurrent = unsafe extern "C" fn(&mut Handle) -> Status;
        // SAFETY: that is its signature, and it only writes the handle.
        let status =
            unsafe { transmute::<NonNull<c_void>, GetCurrent>(GET_CURRENT.address()?)(&mut 0) };
        (status == SUCCESS).then(Api::load)?.ok()
    })
}
