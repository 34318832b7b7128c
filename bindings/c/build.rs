//! Linker settings that keep one copy of the library, and so one pool, in a process.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // The loader matches a dependency by this name against what is loaded, wherever it came from.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libstratapool_c.so");
        // The driver and the C runtime hold callbacks into the library.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
