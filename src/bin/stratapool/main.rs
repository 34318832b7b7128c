//! The `stratapool` command.
//!
//! `trace` reads allocation logs and snapshots, `engine` plays their events through a pool on a
//! `machine`, and each subcommand's module puts those together and prints the result.

mod console;
mod engine;
mod failure;
mod info;
mod job;
mod machine;
mod options;
mod output;
mod replay;
mod report;
#[cfg(interposes)]
mod run;
mod trace;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Tools for the stratapool GPU memory allocator
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run any CUDA program with its allocations served by the pool
    #[cfg(interposes)]
    #[command(
        after_help = "Each flag sets the variable of its name, such as STRATAPOOL_NO_WAIT. Exits as the \
                            program does, or with 2 for a bad flag, or 127 if there is no such program."
    )]
    Run(run::Args),
    /// Replay an allocation log or a PyTorch snapshot through a pool, and print the memory that it took
    #[command(after_help = "Exits with 0, or 1 if an allocation failed, or 2 for bad input.")]
    Replay(replay::Args),
    /// Show who held the memory in an allocation log or a PyTorch snapshot, at its peak and at its end
    #[command(after_help = "Needs no GPU. Exits with 0, or 1 if an allocation failed in the \
                            replay, or 2 for bad input.")]
    Report(report::Args),
    /// Show the driver, the GPUs, and which heap mode each gets and why
    Info(info::Args),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let variables = info::variables();
    // Left over from making a recording, the first would empty that file, and the others would
    // change a replay's figures.
    let ignored: &[&str] = match command {
        #[cfg(interposes)]
        Command::Run(_) => &[],
        Command::Info(_) => &["STRATAPOOL_TRACE"],
        _ => &["STRATAPOOL_TRACE", "STRATAPOOL_CHECKED", "STRATAPOOL_PASS_THROUGH"],
    };
    for name in ignored {
        // SAFETY: no other thread has been started.
        unsafe { std::env::remove_var(name) };
    }
    let result = match command {
        #[cfg(interposes)]
        Command::Run(args) => run::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Info(args) => info::run(&args, variables),
    };
    result.unwrap_or_else(|failure| {
        console::complain("error", failure);
        ExitCode::from(2) // as clap's for a bad argument
    })
}
