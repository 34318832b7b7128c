//! What a pool says about itself, on both backends.

mod checked;
#[path = "../common/mod.rs"]
mod common;
mod pass_through;
mod recording;
mod report;

use std::process::Command;

/// In the parent, a command that runs the calling test again in a process of its own. There, `None`.
fn again(wrapper: &[&str]) -> Option<Command> {
    const MARK: &str = "DIAGNOSTICS_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        return None;
    }
    let mut words: Vec<std::ffi::OsString> = wrapper.iter().map(Into::into).collect();
    words.push(std::env::current_exe().unwrap().into());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env(MARK, "1").args(["--exact", "--include-ignored", "--nocapture"]);
    command.arg(std::thread::current().name().unwrap());
    Some(command)
}

/// The standard error of a command that must succeed.
fn complaints(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{text}");
    text
}
