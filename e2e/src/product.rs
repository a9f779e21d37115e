//! The binary under test.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{self, Ran};

/// Names another build to test, such as the static one.
pub const BINARY_VARIABLE: &str = "LAB_BINARY";

pub fn binary() -> Result<PathBuf> {
    match std::env::var_os(BINARY_VARIABLE) {
        Some(path) => std::fs::canonicalize(&path)
            .with_context(|| format!("{BINARY_VARIABLE} names {}", path.display())),
        None => built_with_the_lab("etcd-handoff-under-test"),
    }
}

/// One of this crate's binaries, which Cargo puts beside or one level above the running one.
pub fn built_with_the_lab(name: &str) -> Result<PathBuf> {
    let running = std::env::current_exe()?;
    let found =
        running.ancestors().skip(1).take(2).map(|directory| directory.join(name)).find(|path| path.is_file());
    found.with_context(|| format!("{name} is not built; run the tests with e2e/run"))
}

/// The product with a clean environment, for a test that sets variables or wants text output.
pub fn command(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Command> {
    use std::os::unix::process::CommandExt;
    let mut command = process::command(binary()?);
    command.arg0("etcd-handoff").args(arguments);
    Ok(command)
}

/// Runs the product on this host with `--output json`.
pub async fn run(arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Ran> {
    let mut command = command(arguments)?;
    command.args(["--output", "json"]);
    process::run(command).await
}
