//! Entry points, errors and kernels by name.

use std::ffi::CStr;

use crate::calls::*;

#[test]
#[ignore = "needs sim-driver"]
fn a_name_means_the_form_of_the_callers_version() {
    for (name, version, flags, form) in [
        (c"cuMemAlloc", 12000, 0, Some("cuMemAlloc_v2")),
        (c"cuCtxCreate", 11000, 0, Some("cuCtxCreate_v2")),
        (c"cuCtxCreate", 13000, 0, Some("cuCtxCreate_v4")),
        (c"cuLaunchKernel", 12000, 2, Some("cuLaunchKernel_ptsz")),
        (c"cuMemcpyHtoD", 12000, 2, Some("cuMemcpyHtoD_v2_ptds")),
        (c"cuInit", 12000, 2, Some("cuInit")),
        (c"cuNothing", 12000, 0, None),
    ] {
        let mut address = 1;
        ok("cuGetProcAddress_v2", &[pointer(name), out(&mut address), version, flags]);
        assert_eq!(address, form.map_or(0, address_of), "{name:?}");
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn errors_have_the_headers_names() {
    let name = std::ptr::with_exposed_provenance(ask("cuGetErrorName", 2));
    // SAFETY: the driver's texts last as long as it is loaded.
    assert_eq!(unsafe { CStr::from_ptr(name) }, c"CUDA_ERROR_OUT_OF_MEMORY");
    assert_eq!(call("cuGetErrorString", &[12345, out(&mut 0_usize)]), 1);
}

#[test]
#[ignore = "needs sim-driver"]
fn a_kernel_that_has_no_rust_form_is_named() {
    complains("the kernel `mystery` is not in", || {
        enter(0);
        let module = get("cuModuleLoadData", &[pointer(c".version 8.0 .entry mystery()")]);
        let find = |name| call("cuModuleGetFunction", &[out(&mut 0_usize), module, pointer(name)]);
        assert_eq!([c"mystery", c"stamp"].map(find), [801, 500]);
    });
}
