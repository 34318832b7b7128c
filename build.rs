//! Says whether the target can have the interposer, and links `stratapool-preload` as a shared library.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(interposes)");
    let [os, libc, arch] =
        ["OS", "ENV", "ARCH"].map(|it| var(format!("CARGO_CFG_TARGET_{it}")).unwrap_or_default());
    if os != "linux" || libc != "gnu" || !matches!(&*arch, "x86_64" | "aarch64") {
        return;
    }
    println!("cargo::rustc-cfg=interposes");
    // A path into the sources would go stale when they move, since cargo does not run this again then.
    let map = format!("{}/exports.map", var("OUT_DIR").expect("cargo sets it"));
    std::fs::write(&map, include_str!("src/bin/preload/exports.map")).expect("OUT_DIR is writable");
    let exports = format!("--version-script={map}");
    // It is a binary because `cargo install` installs nothing else.
    // `-Bsymbolic` keeps its own look-ups out of the `dlsym` of a program that uses `adopt!`.
    for argument in ["-shared", "-l:Scrt1.o", "-Wl,-Bsymbolic,-z,nodelete", "-Xlinker", &exports] {
        println!("cargo::rustc-link-arg-bin=stratapool-preload={argument}");
    }
}
