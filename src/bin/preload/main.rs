//! The shared library that `stratapool run` preloads.

#[cfg(interposes)]
stratapool::adopt!();

/// Names the loader, so that the library can also be started as a program.
#[cfg(interposes)]
#[used]
#[unsafe(link_section = ".interp")]
static LOADER: [u8; 28] = match cfg!(target_arch = "x86_64") {
    true => *b"/lib64/ld-linux-x86-64.so.2\0",
    false => *b"/lib/ld-linux-aarch64.so.1\0\0",
};

fn main() -> std::process::ExitCode {
    eprintln!("This is a library for LD_PRELOAD. Use `stratapool run -- PROGRAM`.");
    2.into()
}
