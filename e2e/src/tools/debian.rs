//! Packages from any Debian release, unpacked into the cache and never installed on the host.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::cache;
use crate::process::output_of;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The mirror that this host's apt uses.
fn mirror() -> Result<String> {
    let targets = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let mirrors = output_of(cache::installer("apt-get")?.args(targets))?;
    Ok(mirrors.lines().next().context("apt knows no Debian mirror; run apt-get update")?.into())
}

/// The code name of this host's release, for packages that need its libraries or its Python.
pub fn host_suite() -> Result<String> {
    let release = fs::read_to_string("/etc/os-release")?;
    let suite = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    Ok(suite.context("/etc/os-release names no release")?.into())
}

/// A root file system with these comma-separated packages, as a directory or a `.tar`.
pub fn bootstrap(suite: &str, packages: &str, target: &Path) -> Result<()> {
    fs::create_dir_all(clients::files::parent(target))?;
    let mut bootstrap = cache::installer("mmdebstrap")?;
    bootstrap.args([
        "--quiet",
        "--variant=minbase",
        "--include",
        packages,
        "--aptopt=Acquire::Retries \"3\"",
    ]);
    output_of(bootstrap.arg(suite).arg(target).arg(mirror()?)).map(drop)
}

/// Unpacks `packages`, without their dependencies, into `directory`.
pub fn unpack(suite: &str, packages: &[&str], directory: &Path) -> Result<()> {
    let _lock = cache::lock(&format!("apt-{suite}"))?;
    let state = cache::root().join("apt").join(suite);
    fs::create_dir_all(state.join("lists/partial"))?;
    fs::write(state.join("status"), "")?;
    fs::write(state.join("sources.list"), format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror()?))?;
    let downloads = crate::scratch::directory()?;
    let apt = |arguments: &[&str]| {
        let mut apt = cache::installer("apt-get")?;
        apt.current_dir(&downloads).args(["-qq", "-oAPT::Sandbox::User=root", "-oDir::Etc::sourceparts=-"]);
        apt.args(["-oAcquire::Retries=3", "-oAcquire::Languages=none", "-oAPT::Update::Error-Mode=any"]);
        for (setting, name) in [
            ("Etc::sourcelist", "sources.list"),
            ("State::lists", "lists"),
            ("State::status", "status"),
            ("Cache", ""),
        ] {
            apt.arg(format!("-oDir::{setting}={}", state.join(name).display()));
        }
        output_of(apt.args(arguments))
    };
    apt(&["update"])?;
    apt(&[&["download"], packages].concat())?;
    fs::create_dir_all(directory)?;
    for package in fs::read_dir(&downloads)? {
        output_of(cache::installer("dpkg-deb")?.arg("--extract").arg(package?.path()).arg(directory))?;
    }
    Ok(())
}
