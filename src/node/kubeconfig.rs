//! The server in a kubeconfig that kubeadm wrote.

use std::path::Path;

use anyhow::{Context, Result};
use clients::{files, yaml};

pub const SERVER: &str = "/clusters/0/cluster/server";

pub fn server_in(kubeconfig: &str) -> Result<String> {
    let config = yaml::load_mapping(Path::new(kubeconfig))?.value;
    let server = config.pointer(SERVER).and_then(|server| server.as_str());
    Ok(server.with_context(|| format!("{kubeconfig} names no server"))?.into())
}

pub fn point_at(kubeconfig: &str, server: &str) -> Result<()> {
    let mut config = yaml::load_mapping(Path::new(kubeconfig))?;
    *config.value.pointer_mut(SERVER).with_context(|| format!("{kubeconfig} names no server"))? =
        server.into();
    files::rewrite_even_if_full(Path::new(kubeconfig), &config.text())
}
