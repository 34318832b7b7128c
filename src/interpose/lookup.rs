//! The ways in which a program finds the driver's functions: `dlsym`, and `cuGetProcAddress`.

use std::ffi::{CStr, c_char, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;

use super::abi::{Call, Pointer, Status};
use super::library::Original;
use crate::sync::Ordering;

pub(super) type Address = *mut c_void;
pub(super) type Dlsym = unsafe extern "C" fn(Address, *const c_char) -> Address;

/// One of the driver's functions, and what stands in for it.
pub(super) struct Hook {
    pub original: &'static Original,
    pub replacement: Address,
}

// SAFETY: the pointer is a function's.
unsafe impl Sync for Hook {}

impl Hook {
    fn replaces(&self, address: Address) -> bool {
        self.original.address().is_some_and(|original| original.as_ptr() == address)
    }
}

/// The `dlsym` that the program would have had. This may run before `malloc` works.
pub(super) fn next_dlsym() -> Dlsym {
    const VERSION: &CStr =
        if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: each address is that of a `dlsym`, which the C library has had under this version for ever.
    unsafe {
        let next = NonNull::new(NEXT.load(Ordering::Acquire)).unwrap_or_else(|| {
            let of_libc = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr());
            let of_libc = NonNull::new(of_libc).expect("the C library has dlsym");
            let next =
                transmute::<NonNull<c_void>, Dlsym>(of_libc)(libc::RTLD_NEXT, c"dlsym".as_ptr());
            NonNull::new(next).unwrap_or(of_libc)
        });
        NEXT.store(next.as_ptr(), Ordering::Release);
        transmute::<NonNull<c_void>, Dlsym>(next)
    }
}

/// `dlsym` for the name of a hook. It gives that only where the program would have got the driver's function.
///
/// # Safety
///
/// As for `dlsym`.
pub(super) unsafe fn dlsym(hook: &Hook, handle: Address, name: *const c_char) -> Address {
    // First, so that `dlerror` is left with the outcome of the program's own look-up.
    let is_in_driver = hook.original.address().is_some();
    // SAFETY: the caller's promise.
    let look_up = |handle| unsafe { next_dlsym()(handle, name) };
    match look_up(handle) {
        // The symbol that is here for programs which link to the driver.
        found if is_here(found) && !is_in_driver => look_up(libc::RTLD_NEXT),
        found if is_in_driver && hook.replaces(found) => hook.replacement,
        found => found,
    }
}

fn is_here(address: Address) -> bool {
    let file_of = |address| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: the call fills in `info` unless it returns 0.
        unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase)
        }
    };
    file_of(address) == file_of(is_here as _)
}

/// `cuGetProcAddress`. Only the driver knows which form of a function a name and a version mean, so the hook is
/// picked by the address that it gives.
pub(super) fn get_proc_address(
    call: &Call<impl Fn() -> Status>,
    hooks: &[Hook],
    name: *const c_char,
    out: Pointer<Address>,
) -> Status {
    call.then(|| {
        // SAFETY: the driver has just read it as a C string.
        let (name, found) =
            (unsafe { CStr::from_ptr(name) }.to_bytes(), out.get().unwrap_or(null_mut()));
        let mut forms = hooks.iter().filter(|hook| hook.original.name.as_bytes().starts_with(name));
        if let Some(hook) = forms.find(|hook| hook.replaces(found)) {
            out.set(hook.replacement);
        }
    })
}
