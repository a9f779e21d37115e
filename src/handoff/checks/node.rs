//! Is this machine fit to become a member?

use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, data_directory};
use clients::pki::Certificate;
use clients::{files, network};
use planner::handoff::model::Check;
use planner::text;

use super::{Findings, Machine, Subject};

/// etcd allocates two log files of 64 MB in advance.
const LOG_BYTES: u64 = 128 << 20;

pub fn judge(
    config: &InitConfig,
    machine: &Machine,
    subject: &Subject,
    findings: &mut Findings,
) -> Result<()> {
    let view = subject.view;
    let (node, data) = (machine.node, config.etcd_data());
    let contents = data_directory::contents(&data)?;
    if !contents.is_empty() {
        findings.refuse(
            Check::DataDirectory,
            format!(
                "{} holds {}; etcd would start from that instead of joining",
                data.display(),
                text::list(contents.iter().map(|path| path.display()))
            ),
            "if no etcd uses it, move it away; prekubeadm belongs on a new machine, before kubeadm",
        );
    }
    for component in [Component::Etcd, Component::KubeApiserver] {
        if let Some(pod) = StaticPod::find(Path::new(MANIFESTS), component)? {
            let observed =
                format!("{} exists, so this machine has a control plane already", pod.path.display());
            findings.refuse(
                Check::DataDirectory,
                observed,
                "run prekubeadm on a new machine, before kubeadm",
            );
        }
    }

    let rename = "give this machine another name, in nodeRegistration.name or as its host name";
    if let Some(same_name) = view.members.iter().find(|view| view.member.name == node.name) {
        findings.refuse(
            Check::MemberName,
            format!("the member {} has this node's name", same_name.member),
            subject.fix_for_a_clash(&node.name, rename),
        );
    }
    if let Some(name) = config.etcd_arg("name").filter(|name| *name != node.name) {
        let observed = format!(
            "etcd would be named {name} and the Node {}, and a member without a Node of its name gets removed",
            node.name
        );
        findings.refuse(Check::MemberName, observed, "remove name from etcd.local.extraArgs");
    }
    let valid = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    if !node.name.chars().all(valid) || !node.name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        findings.refuse(Check::MemberName, format!("{:?} is not a valid name for a Node", node.name), rename);
    }

    let local = network::local_addresses();
    let readdress =
        "set localAPIEndpoint.advertiseAddress to an address of this machine that the legacy members reach";
    if !local.contains(&node.address) || node.address.is_loopback() {
        let observed =
            format!("the advertise address is {}, and this machine has {}", node.address, text::list(local));
        findings.refuse(Check::AdvertiseAddress, observed, readdress);
    }
    if let Some(same_url) =
        view.members.iter().find(|view| view.member.has_started() && node.owns(&view.member))
    {
        let observed = format!(
            "the member {} has this node's peer URL {}",
            same_url.member,
            text::list(&node.peer_urls)
        );
        findings.refuse(
            Check::AdvertiseAddress,
            observed,
            subject.fix_for_a_clash(
                &same_url.member.name,
                "remove that member, or use a machine with another address",
            ),
        );
    }

    certificates_on_disk(config, machine, findings);
    disk_space(&data, machine.snapshot_directory, view.largest_db_bytes(), findings)
}

/// kubeadm reuses an existing certificate without checking its addresses.
fn certificates_on_disk(config: &InitConfig, machine: &Machine, findings: &mut Findings) {
    let (pki, address) = (config.pki(), machine.node.address.to_string());
    let leaves = [
        ("etcd/peer", "etcd/ca", true),
        ("etcd/server", "etcd/ca", true),
        ("etcd/healthcheck-client", "etcd/ca", false),
        ("apiserver-etcd-client", "etcd/ca", false),
        ("apiserver", "ca", true),
    ];
    for (name, ca, serves) in leaves {
        let (path, ca_path) = (pki.join(format!("{name}.crt")), pki.join(format!("{ca}.crt")));
        if !path.exists() {
            if ca == "etcd/ca" && !pki.join("etcd/ca.key").exists() {
                let observed =
                    format!("kubeadm cannot sign {}: the etcd CA's key is missing", path.display());
                return findings.refuse(
                    Check::EtcdCa,
                    observed,
                    format!("put the legacy key at {}", pki.join("etcd/ca.key").display()),
                );
            }
            continue;
        }
        let roots = Certificate::load_bundle(&ca_path).unwrap_or_default();
        let fault = match Certificate::load_bundle(&path).as_deref() {
            Err(error) => format!("is unusable ({})", error.root_cause()),
            Ok([leaf, ..]) if !leaf.is_valid_at(SystemTime::now()) => {
                "has expired, or is not valid yet".into()
            }
            Ok([leaf, ..]) if serves && !leaf.covers(&address) => {
                format!("is for {}, not for {address}", text::list(leaf.alternative_names()))
            }
            Ok(chain) if !chain.iter().any(|link| roots.iter().any(|root| link.is_signed_by(root))) => {
                format!("is not signed by {}", ca_path.display())
            }
            Ok(_) => continue,
        };
        let observed = format!("{} {fault}, and kubeadm would use it", path.display());
        findings.refuse(
            Check::StaleCertificate,
            observed,
            "delete it and its key; kubeadm then makes new ones",
        );
    }
}

fn disk_space(data: &Path, snapshots: Option<&Path>, database: u64, findings: &mut Findings) -> Result<()> {
    let data_disk = files::disk_of(data)?;
    let mut needs = vec![(data, data_disk, database + database / 10 + LOG_BYTES)];
    if let Some(snapshots) = snapshots {
        match files::disk_of(snapshots)? {
            disk if disk.filesystem == data_disk.filesystem => needs[0].2 += database,
            disk => needs.push((snapshots, disk, database)),
        }
    }
    for (path, disk, needed) in needs.into_iter().filter(|(_, disk, needed)| disk.free_bytes < *needed) {
        findings.refuse(
            Check::DiskSpace,
            format!(
                "the disk of {} has {} free, and needs {}",
                path.display(),
                text::bytes(disk.free_bytes),
                text::bytes(needed)
            ),
            "give the machine a larger disk, or put the snapshot elsewhere with --snapshot-dir",
        );
    }
    Ok(())
}
