//! `stratapool run`: starts a program with the pool in place of the driver's allocation calls.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};

use crate::console;
use crate::failure::Failure;

const LIBRARY: &str = "stratapool-preload";

#[derive(clap::Args)]
pub struct Args {
    /// Let a free return at once. It then no longer synchronises the program's other buffers
    #[arg(long)]
    no_wait: bool,
    /// Pin host memory only when a copy or a query first names it. A kernel cannot use it before that
    #[arg(long)]
    pin_on_use: bool,
    /// Leave device memory to the driver, as IPC with a process that is not under `run` needs
    #[arg(long)]
    host_only: bool,
    /// End with peaks, leaks, the time in allocation calls, and which flag would help
    #[arg(long)]
    report: bool,
    /// The most memory to reserve on each device: 8GiB, 50% and the like
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    device_limit: Option<String>,
    /// The most memory to pin for each device
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    pinned_limit: Option<String>,
    /// The most host memory that may stand in for each device's, when that is full
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    overflow_limit: Option<String>,
    /// How long a request that does not fit may wait: 500ms, 2s and the like
    #[arg(long, value_name = "TIME")]
    wait_at_limit: Option<String>,
    /// How far beyond the live peak to grow before acting as at a limit: 0.05, 5% and the like
    #[arg(long, value_name = "SHARE", allow_negative_numbers = true)]
    slack: Option<String>,
    /// Give back memory that has been idle this long [default: 3s]
    #[arg(long, value_name = "TIME")]
    release_after: Option<String>,
    /// How to get memory from the driver: auto, pages or segments. Segments give up IPC, and stream-ordered
    /// memory that outlasts its context
    #[arg(long, value_name = "MODE")]
    heap_mode: Option<String>,
    /// Record every allocation and free in this file, where %p stands for the process's id
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Put guards round each block and poison in freed ones, and report damage
    #[arg(long)]
    checked: bool,
    /// Make each request a driver allocation of its own, for compute-sanitizer
    #[arg(long)]
    pass_through: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// This process becomes the program, so that signals and the exit status need no passing on.
pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let library = find_library()?;
    set_variables(args)?;
    preload(&library)?;
    let (program, arguments) = args.command.split_first().expect("it is required");
    let error = Command::new(program).args(arguments).exec();
    console::complain("error", format_args!("cannot run {}: {error}", program.display()));
    // As a shell's are.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}

fn set(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: no other thread is running.
    unsafe { env::set_var(name, value) };
}

fn set_variables(args: &Args) -> Result<(), Failure> {
    let switch = |is_on: bool| is_on.then(|| "1".to_owned());
    let flags = [
        ("no-wait", switch(args.no_wait)),
        ("pin-on-use", switch(args.pin_on_use)),
        ("host-only", switch(args.host_only)),
        ("report", switch(args.report)),
        ("checked", switch(args.checked)),
        ("pass-through", switch(args.pass_through)),
        ("device-limit", args.device_limit.clone()),
        ("pinned-limit", args.pinned_limit.clone()),
        ("overflow-limit", args.overflow_limit.clone()),
        ("wait-at-limit", args.wait_at_limit.clone()),
        ("slack", args.slack.clone()),
        ("release-after", args.release_after.clone()),
        ("heap-mode", args.heap_mode.clone()),
    ];
    let variable = |flag: &str| format!("STRATAPOOL_{}", flag.to_uppercase().replace('-', "_"));
    let given: Vec<_> =
        flags.into_iter().filter_map(|(flag, value)| Some((flag, value?))).collect();
    if let Some((flag, _)) = given.iter().find(|(_, value)| value.trim().is_empty()) {
        return Err(Failure::Setting(format!("--{flag} needs a value")));
    }
    given.iter().for_each(|(flag, value)| set(&variable(flag), value));
    let blame = |error: stratapool::Error| {
        let as_given = |text: String, &(flag, _): &(&str, String)| {
            text.replace(&variable(flag), &format!("--{flag}"))
        };
        Failure::Setting(given.iter().fold(error.to_string(), as_given))
    };
    stratapool::__interpose::check_variables().map_err(blame)?;
    if let Some(trace) = &args.trace {
        set("STRATAPOOL_TRACE", trace_file(trace)?);
    }
    Ok(())
}

/// The program may change its working folder.
fn trace_file(path: &Path) -> Result<PathBuf, Failure> {
    let refuse = |error| Failure::Write { path: path.into(), error };
    let file = path::absolute(path).map_err(refuse)?;
    match file.parent().filter(|_| !file.is_dir()) {
        None => Err(refuse(ErrorKind::IsADirectory.into())),
        Some(_) if file.exists() => Ok(file),
        Some(folder) => tempfile::tempfile_in(folder).map(|_| file.clone()).map_err(refuse),
    }
}

fn find_library() -> Result<PathBuf, Failure> {
    let own = env::current_exe()
        .map_err(|error| Failure::Open { path: "/proc/self/exe".into(), error })?;
    Some(own.with_file_name(LIBRARY))
        .filter(|it| it.is_file())
        .ok_or(Failure::NoLibrary(own.with_file_name(LIBRARY)))
}

/// Ours comes last: a sanitizer must be first, and other libraries reach us as they would the driver.
fn preload(library: &Path) -> Result<(), Failure> {
    let append = |name, item: &OsStr| {
        let earlier = env::var_os(name).filter(|list| !list.is_empty());
        set(
            name,
            earlier
                .iter()
                .map(OsString::as_os_str)
                .chain([item])
                .collect::<Vec<_>>()
                .join(OsStr::new(":")),
        );
    };
    let has = |marks: &[u8]| library.as_os_str().as_bytes().iter().any(|byte| marks.contains(byte));
    match library.parent() {
        _ if has(b":;$") => {
            let text = format!(
                "{} cannot be preloaded from a folder with : ; or $ in its name",
                library.display()
            );
            return Err(Failure::Setting(text));
        }
        // The loader splits the one list at spaces, and the other not.
        Some(folder) if has(b" ") => {
            append("LD_LIBRARY_PATH", folder.as_os_str());
            append("LD_PRELOAD", OsStr::new(LIBRARY));
        }
        _ => append("LD_PRELOAD", library.as_os_str()),
    }
    Ok(())
}
