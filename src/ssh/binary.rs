//! Chooses the binary for a host that has none of this release.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use planner::hosts::HostReason;

use super::shell::Shell;

const OWN: &str = "/proc/self/exe";
/// ELF's number for each architecture, with the name that `uname -m` gives it.
const ARCHITECTURES: [(u8, &str); 2] = [(62, "x86_64"), (183, "aarch64")];
pub const FIX: &str = "install this release on that host, or give its static binary to --binary";

/// The first of `given` that the host can run, or else this program itself.
pub fn choose<'a>(given: &'a [PathBuf], host: &Shell) -> Result<&'a Path> {
    for path in given.iter().map(PathBuf::as_path).chain([Path::new(OWN)]) {
        if architecture_of(path)? == Some(&host.architecture) {
            return Ok(path);
        }
    }
    let Shell { destination, architecture, .. } = host;
    let observed = format!("{destination} is {architecture}, and there is no binary for that here");
    Err(HostReason::UnusableBinary.refuse(observed, FIX).into())
}

fn architecture_of(path: &Path) -> Result<Option<&'static str>> {
    let mut header = [0; 20];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut header));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    anyhow::ensure!(header.starts_with(b"\x7fELF"), "{} is no Linux binary; unpack it first", path.display());
    Ok(ARCHITECTURES.into_iter().find(|(number, _)| header[18..] == [*number, 0]).map(|(_, name)| name))
}
