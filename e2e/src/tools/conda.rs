//! conda-forge's packages. Each is pinned by its checksum, so no index is downloaded and nothing is solved.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};

use super::cache;
use crate::process::output_of;

const PINS: &str = include_str!("../../conda-packages.sha256");
/// A package is a zip file, with the installed files in one of its archives.
const UNPACK: &str = r#"
    curl --fail --silent --show-error --location --retry 3 --output package "$1"
    echo "$2  package" | sha256sum --check --quiet
    bsdtar -xOf package 'pkg-*' | bsdtar -x -C "$3""#;

/// Unpacks `packages` in this version, without their dependencies, into `directory`.
pub fn unpack(packages: &[&str], version: &str, directory: &Path) -> Result<()> {
    let channel = Channel::from_str("conda-forge", &ChannelConfig::default_with_root_dir(PathBuf::new()))?;
    let downloads = crate::scratch::directory()?;
    std::fs::create_dir_all(directory)?;
    for package in packages {
        let (checksum, file) = pin(package, version)?;
        let url = channel.platform_url(Subdir::Linux64).join(file)?;
        let mut shell = cache::installer("bash")?;
        shell.args(["-euo", "pipefail", "-c", UNPACK, "unpack", url.as_str(), checksum]).arg(directory);
        output_of(shell.current_dir(&downloads))?;
    }
    Ok(())
}

fn pin(package: &str, version: &str) -> Result<(&'static str, &'static str)> {
    let wanted = format!("{package}-{version}-");
    let mut pins = PINS.lines().filter_map(|line| line.split_once("  "));
    pins.find(|(_, file)| file.starts_with(&wanted))
        .with_context(|| format!("e2e/conda-packages.sha256 has no {package} {version}"))
}
