//! Programs built from the Go modules in `e2e/go`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{cache, conda};
use crate::process::output_of;

const GO: &str = "1.26.3";

/// A directory in `e2e/go`.
#[derive(Clone, Copy)]
pub struct Module<'a>(pub &'a str);

#[derive(Clone, Copy)]
pub enum Effort {
    /// Builds much sooner.
    Unoptimised,
    /// For a program that is measured.
    Optimised,
}

impl Module<'_> {
    pub fn directory(self) -> PathBuf {
        crate::scratch::repository().join("e2e/go").join(self.0)
    }

    pub fn build(self, package: &str, effort: Effort, linker_flags: &str, output: &Path) -> Result<()> {
        let compiler = match effort {
            Effort::Unoptimised => "-gcflags=all=-N -l -dwarf=false",
            Effort::Optimised => "-gcflags=all=-dwarf=false",
        };
        let mut go = self.go()?;
        go.args(["build", "-buildvcs=false", compiler, &format!("-ldflags=-s -w {linker_flags}"), "-o"]);
        output_of(go.arg(output).arg(package)).map(drop)
    }

    /// Where the source of a module that this one requires lies. That needs no build.
    pub fn source_of(self, required: &str) -> Result<PathBuf> {
        let found: Value =
            serde_json::from_str(&output_of(self.go()?.args(["mod", "download", "-json", required]))?)?;
        Ok(found["Dir"].as_str().context("go named no directory")?.into())
    }

    fn go(self) -> Result<Command> {
        let root = cache::once(&format!("go-{GO}"), |directory| conda::unpack(&["go"], GO, directory))?;
        let mut go = cache::installer(root.join("go/bin/go"))?;
        go.current_dir(self.directory()).env("CGO_ENABLED", "0").env_remove("GOROOT");
        Ok(go)
    }
}
