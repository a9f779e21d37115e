//! The files with which a legacy host could still read the cluster's data, or act as its administrator.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::files;
use clients::kubeadm::this_node::{self, key_beside};
use clients::kubeadm::{Component, KUBELET_KUBECONFIG, PKI};
use clients::pki::{Certificate, PrivateKey};
use planner::decommission::Completed;

use crate::node::STATE_DIRECTORY;
use crate::node::etcd::LocalMember;
use crate::node::manifests::RETIRED;

/// In /etc/kubernetes. `kubeadm upgrade` leaves a copy of etcd's data in the last.
const OF_KUBEADM: [&str; 5] =
    ["admin.conf", "super-admin.conf", "controller-manager.conf", "scheduler.conf", "tmp"];
const SIGNING_KEYS: [&str; 3] = ["ca.key", "front-proxy-ca.key", "sa.key"];
const KUBELETS_KEYS: &str = "/var/lib/kubelet/pki";
const SECRET_FLAGS: [&str; 3] =
    ["service-account-signing-key-file", "encryption-provider-config", "etcd-keyfile"];

/// Those that exist. Of etcd's directories, only its own files go, since each may be a mount point.
pub fn paths(
    was_a_control_plane: bool,
    members: &[LocalMember],
    Completed { snapshots, cas, .. }: &Completed,
) -> Result<BTreeSet<PathBuf>> {
    let is_a_snapshot =
        |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().starts_with("snapshot-");
    let mut all = Vec::from_iter(files::entries(STATE_DIRECTORY.as_ref())?.into_iter().filter(is_a_snapshot));
    all.extend(snapshots.iter().map(|copy| copy.snapshot.path.clone()));
    let mut etcd_cas = Vec::new();
    for member in members {
        all.push(member.data.join("member"));
        if let Some(directory) = &member.separate_log {
            let is_a_log = |path: &PathBuf| path.extension().is_some_and(|it| it == "wal" || it == "tmp");
            all.extend(files::entries(directory)?.into_iter().filter(is_a_log));
        }
        all.extend(["key-file", "peer-key-file"].iter().filter_map(|flag| member.service.file(flag)));
        etcd_cas.extend(member.service.file("trusted-ca-file"));
    }
    if was_a_control_plane {
        all.extend(OF_KUBEADM.map(|name| Path::new(KUBELET_KUBECONFIG).with_file_name(name)));
        all.extend([RETIRED.path().join(".kubelet.conf"), KUBELETS_KEYS.into()]);
        let api_server = this_node::manifest(Component::KubeApiserver)?;
        all.extend(api_server.iter().flat_map(|pod| SECRET_FLAGS.map(|flag| pod.file(flag))).flatten());
        all.extend(
            this_node::manifest(Component::KubeControllerManager)?
                .and_then(|it| it.file("cluster-signing-key-file")),
        );
        let certificates = api_server.as_ref().and_then(|pod| pod.file("tls-cert-file"));
        let own = certificates.as_deref().map(files::parent).filter(|it| it.join("sa.pub").exists());
        own.into_iter().chain([Path::new(PKI)]).try_for_each(|directory| keys_in(directory, &mut all))?;
        etcd_cas.extend(api_server.and_then(|pod| pod.file("etcd-cafile")));
    }
    // A host that stays on as a worker may need its client's key, as for Calico.
    let stays_a_worker = !was_a_control_plane && Path::new(KUBELET_KUBECONFIG).exists();
    // Some installers copy the cluster's keys to the etcd hosts too.
    if Certificate::load_bundle(&Path::new(PKI).join("ca.crt"))
        .is_ok_and(|own| own.iter().any(|it| cas.contains(&it.fingerprint())))
    {
        all.extend(SIGNING_KEYS.map(|name| Path::new(PKI).join(name)));
        if !stays_a_worker {
            keys_in(PKI.as_ref(), &mut all)?;
        }
    }
    for ca in &etcd_cas {
        all.push(key_beside(ca));
        all.extend(keys_signed_by(ca)?.into_iter().filter(|_| !stays_a_worker));
    }
    Ok(all.into_iter().filter_map(|path| path.canonicalize().ok()).collect())
}

fn keys_in(directory: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    for path in files::entries(directory)? {
        match path.symlink_metadata()?.is_dir() {
            true => keys_in(&path, found)?,
            false => found.extend(PrivateKey::load(&path).ok().map(|_| path)),
        }
    }
    Ok(())
}

/// The CA's directory may be the system's, so only the keys of its own certificates count.
fn keys_signed_by(ca: &Path) -> Result<Vec<PathBuf>> {
    let cas = Certificate::load_bundle(ca).unwrap_or_default();
    let is_ours =
        |path: &PathBuf| Certificate::load(path).is_ok_and(|it| cas.iter().any(|ca| it.is_signed_by(ca)));
    Ok(files::entries(files::parent(ca))?.into_iter().filter(is_ours).map(|path| key_beside(&path)).collect())
}
