//! Will the new machine have every file that its kubelet and its static pods open?

use std::path::Path;

use clients::kube::items;
use clients::kubeadm::init_config::text;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, flags, standard};
use clients::pki::Certificate;
use planner::handoff::model::Check::{self, MissingFile};
use planner::text::is_listed;
use serde_json::Value;

use super::disk::{NewDisk, Presence};
use super::findings::Findings;
use super::subject::Planned;
use crate::comparison::reach::{self, is_input};
use crate::handoff::cluster::legacy::{KUBELET_CONFIG, LegacyCluster};

/// Where `kubeadm join` puts the cluster's CA.
pub const JOINED_CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const CLIENT_CA: &str = "/authentication/x509/clientCAFile";
/// The kubelet's settings that name a file, each with the flag that overrides it.
const KUBELET_FILES: [(&str, &str); 4] = [
    (CLIENT_CA, "client-ca-file"),
    ("/resolvConf", "resolv-conf"),
    ("/tlsCertFile", "tls-cert-file"),
    ("/tlsPrivateKeyFile", "tls-private-key-file"),
];

pub fn judge(planned: Option<&Planned>, legacy: &LegacyCluster, findings: &mut Findings) {
    findings.judges([MissingFile]);
    let stored = legacy.document(KUBELET_CONFIG, "kubelet");
    let client_ca = unusual_client_ca(&stored);
    let Some(planned) = planned else {
        return client_ca.into_iter().for_each(|path| refuse_stored(CLIENT_CA, path, findings));
    };
    let refused_before = findings.refusals.len();
    kubelet(planned, &stored, findings);
    if let Some(path) = client_ca.filter(|_| findings.refusals.len() == refused_before) {
        let warning =
            format!("a kubelet that joins needs {path}, and `kubeadm join` writes only {JOINED_CA}");
        findings.warn(MissingFile, format!("{warning}; {}", fix_for_stored(CLIENT_CA)));
    }
    if let Ok(pods) = &planned.pods {
        pods.all.iter().for_each(|each| pod(planned, each, !pods.has_unknown_patches, findings));
    }
}

pub fn unusual_client_ca(kubelet_config: &Value) -> Option<&str> {
    kubelet_config.pointer(CLIENT_CA).and_then(text).filter(|path| *path != JOINED_CA)
}

fn field_name(pointer: &str) -> String {
    pointer[1..].replace('/', ".")
}

fn fix_for_stored(pointer: &str) -> String {
    let edit = format!(
        "run `kubectl -n kube-system edit configmap kubelet-config`, and set {}",
        field_name(pointer)
    );
    match pointer {
        CLIENT_CA => format!("{edit} to {JOINED_CA}, as `etcd-handoff migrate` does"),
        "/staticPodPath" => format!("{edit} to {MANIFESTS}"),
        _ => {
            format!("provide it in the machine image or in `files`; or {edit} to what the new machines have")
        }
    }
}

fn refuse_stored(pointer: &str, path: &str, findings: &mut Findings) {
    let observed = format!(
        "the ConfigMap {KUBELET_CONFIG} has {} {path}, which a new machine lacks, so no pod could start there",
        field_name(pointer)
    );
    findings.refuse(MissingFile, observed, fix_for_stored(pointer));
}

fn kubelet(Planned { config, disk, .. }: &Planned, stored: &Value, findings: &mut Findings) {
    let own = config.kubelet();
    let settings = own.unwrap_or(stored);
    let mut given = flags::owned(config.kubelet_args());
    if matches!(disk, NewDisk::Here) {
        given.extend(flags::of_kubelet_from_operator().unwrap_or_default());
    }
    let is_absent = |path: &str| match disk.presence(path.as_ref(), config) {
        Presence::Unknown => matches!(disk, NewDisk::Unknown) && path.starts_with("/etc/kubernetes/"),
        presence => presence == Presence::Absent,
    };

    for (pointer, flag) in KUBELET_FILES.into_iter().chain([("/staticPodPath", "pod-manifest-path")]) {
        let field = pointer.rsplit('/').next().unwrap_or_default();
        let is_overridden = flags::last(&given, flag).is_some();
        let Some(path) = settings.pointer(pointer).and_then(text).filter(|_| !is_overridden) else {
            continue;
        };
        let is_wrong =
            if field == "staticPodPath" { Path::new(path) != Path::new(MANIFESTS) } else { is_absent(path) };
        match own {
            _ if !is_wrong => {}
            _ if disk.may_patch("kubeletconfiguration", field, config) => findings.warn(
                MissingFile,
                format!("the kubelet's {field} {path} does not fit a new machine, unless a kubeadm patch replaces it"),
            ),
            None => refuse_stored(pointer, path, findings),
            Some(_) => findings.refuse(
                MissingFile,
                format!(
                    "the config's KubeletConfiguration has {} {path}, which does not fit this machine",
                    field_name(pointer)
                ),
                "correct that, or provide the file",
            ),
        }
    }
    let names_a_file = |flag: &str| is_input(flag) || flag == "resolv-conf" || flag.ends_with("-bin-dir");
    for (flag, path) in given.iter().filter(|(flag, path)| names_a_file(flag) && is_literal_path(path)) {
        if !["config", "kubeconfig", "bootstrap-kubeconfig", "lock-file"].contains(&flag.as_str())
            && is_absent(path)
        {
            let observed = format!("the kubelet's --{flag} names {path}, which the new machine lacks");
            findings.refuse(MissingFile, observed, "provide it in the machine image or in `files`");
        }
    }
}

fn pod(
    Planned { config, disk, .. }: &Planned,
    (component, pod): &(Component, StaticPod),
    is_whole: bool,
    findings: &mut Findings,
) {
    let require = |path: &Path, user: &str, findings: &mut Findings| {
        let (shown, fix) = (path.display(), "add it to `files`, as `etcd-handoff generate template` does");
        match (disk.presence(path, config), disk) {
            (Presence::Absent, NewDisk::Here) => {
                findings.refuse(MissingFile, format!("{user} needs {shown}, which this machine lacks"), fix)
            }
            (Presence::Absent, _) => findings.refuse(
                MissingFile,
                format!("{user} needs {shown}, which the template does not provide"),
                format!("{fix}; if the machine image has it, add --skip-check {MissingFile} here"),
            ),
            (Presence::Unknown, NewDisk::FromTemplate { .. }) if !standard::is_trust_store(path) => {
                findings.warn(MissingFile, format!("{user} needs {shown}; the machine image must provide it"))
            }
            _ => {}
        }
    };
    for volume in items(&pod.manifest.value["spec"]["volumes"]) {
        let must_exist = matches!(volume["hostPath"]["type"].as_str(), Some("File" | "Directory" | "Socket"));
        let path = Path::new(volume["hostPath"]["path"].as_str().unwrap_or_default());
        // kubeadm makes its certificates' directory, and so the directories above that.
        if must_exist && !config.pki().starts_with(path) {
            require(path, &format!("the volume {} of {component}", volume["name"]), findings);
        }
    }

    for file in reach::files(pod, |path| disk.read(path)).into_iter().filter(|file| file.is_required) {
        let user = match &file.named_by {
            None => format!("{component} --{}", file.setting),
            Some(other) => format!("{component}'s file {}", other.display()),
        };
        let path = file.path.display();
        match &file.on_the_node {
            Some(on_the_node) => require(on_the_node, &user, findings),
            None if !is_whole => findings
                .warn(MissingFile, format!("{user} names {path}, which only a kubeadm patch may mount")),
            None => findings.refuse(
                MissingFile,
                format!("{user} names {path}, and no volume of that pod holds it"),
                "mount it with extraVolumes, as `etcd-handoff generate template` does",
            ),
        }
        // The controller manager reads its signer only once it leads, so a standby looks healthy.
        let bundle = file.content.and_then(|pem| Certificate::bundle_from_pem(&pem).ok()).unwrap_or_default();
        if is_listed("cluster-signing-*cert-file", &file.setting) && bundle.len() > 1 {
            findings.refuse(
                Check::ClusterCa,
                format!("{user} names {path}, which holds {} certificates, so it would crash once it leads", bundle.len()),
                "name a file with the signer's certificate alone in controllerManager.extraArgs, and add it to `files`, \
                 as `etcd-handoff generate template` does",
            );
        }
    }
}

/// A path with a placeholder gets its value only on the machine.
fn is_literal_path(text: &str) -> bool {
    text.starts_with('/') && !planner::text::has_placeholder(text)
}
