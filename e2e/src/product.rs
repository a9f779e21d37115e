//! The binary under test.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{self, Ran};
use crate::scratch;
use crate::tools::cache;

/// Names another build to test, such as the static one.
pub const BINARY_VARIABLE: &str = "LAB_BINARY";

/// The releases that introduced each stored format.
pub const FORMAT_1: &str = "fb611d8";
pub const FORMAT_2: &str = "6a14d11";

pub fn binary() -> Result<PathBuf> {
    match std::env::var_os(BINARY_VARIABLE) {
        Some(path) => std::fs::canonicalize(&path)
            .with_context(|| format!("{BINARY_VARIABLE} names {}", path.display())),
        None => with_crash_points(),
    }
}

/// The lab's own debug build, whatever else is under test. No other build has crash points.
pub fn with_crash_points() -> Result<PathBuf> {
    built_with_the_lab("etcd-handoff-under-test")
}

/// A release, built from this repository's history.
pub fn released(commit: &str) -> Result<PathBuf> {
    let build = |directory: &Path| {
        let source = scratch::directory()?;
        let script = r#"git archive "$1" | tar -x -C "$2"; cd "$2"; cargo build --locked; install -Dt "$3" target/debug/etcd-handoff"#;
        let mut shell = cache::installer("bash")?;
        shell.args(["-euo", "pipefail", "-c", script, "build", commit]).arg(source.path()).arg(directory);
        process::output_of(shell.current_dir(scratch::repository()).env_remove("CARGO_TARGET_DIR")).map(drop)
    };
    Ok(cache::once(&format!("etcd-handoff-{commit}"), build)?.join("etcd-handoff"))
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
