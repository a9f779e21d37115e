//! The files that an operator gives to `generate template` and to `check --template`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clients::files;
use clients::yaml::Document;

use super::class::copy_for_cluster;
use super::documents::{Documents, find_cluster, objects_in};
use crate::output::report::UsageError;

/// A provider's template, ready to be edited: a class is replaced by a copy.
pub fn to_merge_into(
    path: &Path,
    class: Option<&Path>,
    name: &str,
    warnings: &mut Vec<String>,
) -> Result<Documents> {
    let (all, shared) = read_both(path, class)?;
    prepared(all, class.map(|_| &shared[..]), name, warnings)
        .with_context(|| format!("cannot use {}", shown(path)))
}

/// The same for documents that have been read. `class` are those of `--class`.
pub fn prepared(
    mut all: Vec<Document>,
    class: Option<&[Document]>,
    name: &str,
    warnings: &mut Vec<String>,
) -> Result<Documents> {
    let cluster = find_cluster(&all, Some(name))?;
    match all[cluster].value["spec"]["topology"].is_null() {
        true => {
            ensure!(class.is_none(), UsageError("its Cluster has no spec.topology, so drop --class".into()))
        }
        false => copy_for_cluster(&mut all, cluster, class.unwrap_or_default(), warnings)?,
    }
    Documents::of(all, Some(name))
}

/// A template as it will be applied.
pub fn to_judge(path: &Path, class: Option<&Path>) -> Result<Documents> {
    let (all, shared) = read_both(path, class)?;
    let is_for_kubeadm = all.iter().any(|document| document.kind() == "ClusterConfiguration");
    ensure!(!is_for_kubeadm, UsageError(format!("{} is a kubeadm config; give it to --config", shown(path))));
    // A class's file may hold an example of a Cluster.
    let shared = shared.into_iter().filter(|document| document.kind() != "Cluster");
    Documents::of(all.into_iter().chain(shared).collect(), None)
        .with_context(|| format!("cannot use {}", shown(path)))
}

pub fn shown(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

pub fn read_both(path: &Path, class: Option<&Path>) -> Result<(Vec<Document>, Vec<Document>)> {
    let are_both_piped = path == "-" && class.is_some_and(|class| class == "-");
    ensure!(
        !are_both_piped,
        UsageError("only one file can be standard input; join the two, and drop --class".into())
    );
    let objects_of = |path| objects_in(&read(path)?).with_context(|| format!("cannot use {}", shown(path)));
    Ok((objects_of(path)?, class.map(objects_of).transpose()?.unwrap_or_default()))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    if path != "-" {
        return files::read(path);
    }
    let mut bytes = Vec::new();
    std::io::stdin()
        .take(files::MAX_INPUT_BYTES + 1)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    ensure!(bytes.len() as u64 <= files::MAX_INPUT_BYTES, "standard input is too large to be a template");
    Ok(bytes)
}
