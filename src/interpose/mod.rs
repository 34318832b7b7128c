//! The pool in place of the driver's allocation calls, for a program that knows nothing of it.
//!
//! [`adopt!`](crate::adopt) defines the driver's symbols, and `dlsym`, in the binary that uses it. The library
//! that `stratapool run` preloads is one such binary. Each symbol jumps to a function of `entry_points`, which
//! has the table of handlers.

#![expect(missing_debug_implementations, reason = "it is not public API")]

mod abi;
mod allocate;
mod captures;
mod contexts;
mod copies;
mod default_pool;
mod endings;
#[expect(non_snake_case, reason = "the names are the driver's")]
pub mod entry_points;
mod fills;
mod free;
mod index;
mod ipc;
mod library;
mod lookup;
mod options;
mod pinning;
mod queries;
mod report;
mod streams;
mod tally;

pub use report::at_end;

/// Checks the variables that the interposer and its pools read.
///
/// # Errors
///
/// [`Error::Config`](crate::Error::Config), naming one whose value cannot be used.
pub fn check_variables() -> crate::error::Result<()> {
    options::Options::read().map(drop)
}

/// Makes every CUDA allocation of this process come from the [`global`](crate::global) pools, as
/// `stratapool run` does from outside.
///
/// Put it beside `fn main`, as you would a `#[global_allocator]`. It covers all dependencies, whichever
/// version of cudarc they use, and the C libraries that they call.
///
/// ```no_run
/// use stratapool::cudarc::driver::CudaContext;
///
/// stratapool::adopt!();
///
/// fn main() -> Result<(), Box<dyn std::error::Error>> {
///     let context = CudaContext::new(0)?;
///     let plain_slice = context.default_stream().alloc_zeros::<f32>(1000)?;
///     assert_eq!(stratapool::global(&context)?.stats().device.live_bytes, 4000);
///     Ok(())
/// }
/// ```
///
/// The `STRATAPOOL_*` variables configure it, and so does [`build_global`](crate::Builder::build_global)
/// before a context's first allocation. `docs/run.md` has the rules. It exists only on Linux with glibc, on
/// x86-64 and AArch64.
#[macro_export]
macro_rules! adopt {
    () => {
        const _: () = {
            $crate::__entry_points!($crate::__symbols);
        };
    };
}

/// Defines `dlsym`, and each of the driver's symbols as a jump to its entry point.
#[doc(hidden)]
#[macro_export]
macro_rules! __symbols {
    ($call:ident; $($name:ident $(| $per_thread:ident)? ($($list:tt)*) $(=> $handler:expr)?;)*) => {
        $($crate::__symbols!(@jump $name); $($crate::__symbols!(@jump $per_thread);)?)*

        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn dlsym() {
            // The arguments and the return address are as they were when it jumps on.
            #[cfg(target_arch = "x86_64")]
            ::core::arch::naked_asm!(
                "push rdi", "push rsi", "push rax", "call {}", "pop rsi", "pop rsi", "pop rdi", "jmp rax",
                sym $crate::__interpose::choose_dlsym,
            );
            #[cfg(target_arch = "aarch64")]
            ::core::arch::naked_asm!(
                "stp x0, x1, [sp, -32]!", "str x30, [sp, 16]", "bl {}", "mov x16, x0",
                "ldr x30, [sp, 16]", "ldp x0, x1, [sp], 32", "br x16",
                sym $crate::__interpose::choose_dlsym,
            );
        }

        #[used]
        #[unsafe(link_section = ".fini_array")]
        static AT_END: extern "C" fn() = $crate::__interpose::at_end;
    };
    (@jump $name:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            ::core::arch::naked_asm!("jmp {}", sym $crate::__interpose::$name);
            #[cfg(target_arch = "aarch64")]
            ::core::arch::naked_asm!("b {}", sym $crate::__interpose::$name);
        }
    };
}
