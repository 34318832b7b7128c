//! Gives the library the driver's names, and gives the tests the README's first example.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    // `-Bsymbolic` keeps a preloaded library's hooks out of what `cuGetProcAddress` returns.
    // `nodelete` keeps the code loaded for the thread that runs the streams.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");

    // cudarc opens `libcuda.so` and most others `libcuda.so.1`. Both must be one file.
    let out = env::var("OUT_DIR").expect("cargo sets it");
    let profile = Path::new(&out).ancestors().nth(3).expect("it is PROFILE/build/PACKAGE/out");
    match std::os::unix::fs::symlink("libcuda.so", profile.join("libcuda.so.1")) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        outcome => outcome?,
    }

    println!("cargo::rerun-if-changed=../README.md");
    let readme = fs::read_to_string("../README.md")?;
    let example = readme.split("```").find_map(|block| block.strip_prefix("rust,no_run"));
    fs::write(Path::new(&out).join("readme.rs"), example.expect("the README has a GPU example"))
}
