//! A launch's arguments.

use std::ffi::c_void;

use bytemuck::Pod;

/// The array of pointers that the program passes to a launch.
#[repr(transparent)]
pub struct Arguments(*const *const c_void);

impl Arguments {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The next argument, which the kernel declares as a `T`.
    pub fn take<T: Pod>(&mut self) -> T {
        // SAFETY: only a caller of an entry point makes this type, and it passes a pointer to each
        // argument that the kernel declares.
        let value = unsafe { self.0.read().cast::<T>().read_unaligned() };
        self.0 = self.0.wrapping_add(1);
        value
    }
}
