//! Will the new machine have every file that its kubelet and its static pods open?

use std::collections::BTreeSet;
use std::path::Path;

use clients::kube::items;
use clients::kubeadm::cluster_config::{extra_args, extra_volumes};
use clients::kubeadm::init_config::text;
use clients::kubeadm::{Component, MANIFESTS, flags, standard};
use clients::yaml;
use planner::handoff::model::Check::MissingFile;
use serde_json::Value;

use super::disk::{NewDisk, Presence};
use super::findings::Findings;
use super::subject::Planned;
use crate::handoff::cluster::legacy::{KUBELET_CONFIG, LegacyCluster};

/// Where `kubeadm join` puts the cluster's CA.
const JOINED_CA: &str = "/etc/kubernetes/pki/ca.crt";
const CLIENT_CA: &str = "/authentication/x509/clientCAFile";
/// The kubelet's settings that name a file, each with the flag that overrides it.
const KUBELET_FILES: [(&str, &str); 4] = [
    (CLIENT_CA, "client-ca-file"),
    ("/resolvConf", "resolv-conf"),
    ("/tlsCertFile", "tls-cert-file"),
    ("/tlsPrivateKeyFile", "tls-private-key-file"),
];
/// A flag whose name has one of these endings names a file that the program reads.
const INPUTS: &str =
    "authority cafile cert-key certfile config file keyfile kubeconfig client-certificate client-key";
/// The fields by which a kubeconfig, or an admission, authorization or egress configuration, names another file.
const REFERENCES: &str = "caBundle certificate-authority client-certificate client-key clientCert clientKey \
    kubeConfigFile path tokenFile";

pub fn judge(planned: Option<&Planned>, legacy: &LegacyCluster, findings: &mut Findings) {
    findings.judges([MissingFile]);
    let stored = legacy.document(KUBELET_CONFIG, "kubelet");
    let client_ca = stored.pointer(CLIENT_CA).and_then(text).filter(|path| *path != JOINED_CA);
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
    for component in standard::COMPONENTS.map(|(component, _)| component).into_iter().chain([Component::Etcd])
    {
        pod(planned, component, findings);
    }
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
        CLIENT_CA => format!("{edit} to {JOINED_CA}"),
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
    let own = config.documents.iter().find(|document| document.kind() == "KubeletConfiguration");
    let settings = own.map_or(stored, |document| &document.value);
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

fn pod(Planned { config, disk, .. }: &Planned, component: Component, findings: &mut Findings) {
    let settings = standard::settings_of(config.cluster(), component);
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
    for volume in extra_volumes(settings) {
        let must_exist = matches!(volume.path_type.as_deref(), Some("File" | "Directory" | "Socket"));
        // kubeadm makes its certificates' directory, and so the directories above that.
        if must_exist && !config.pki().starts_with(&volume.host_path) {
            require(&volume.host_path, &format!("the volume {:?} of {component}", volume.name), findings);
        }
    }

    let inputs = extra_args(settings).into_iter().filter(|(flag, _)| is_input(flag));
    let paths = inputs.flat_map(|(flag, value)| {
        let paths = value.split(':').next().unwrap_or_default().split(',').filter(|it| is_literal_path(it));
        paths.map(move |path| (format!("{component} --{flag}"), path.to_owned()))
    });
    let (mut wanted, mut seen): (Vec<_>, _) = (paths.collect(), BTreeSet::new());
    while let Some((user, path)) = wanted.pop() {
        if !seen.insert(path.clone()) {
            continue;
        }
        match standard::host_path(config.cluster(), component, &path) {
            Some(on_the_node) => {
                require(&on_the_node, &user, findings);
                let document = disk.read(&on_the_node).and_then(|content| yaml::parse_mapping(&content).ok());
                let further = document.iter().flat_map(|document| references(&document.value));
                wanted.extend(further.map(|further| (format!("{component}'s file {path}"), further)));
            }
            None if disk.may_patch(&component.to_string(), "volumeMounts", config) => findings
                .warn(MissingFile, format!("{user} names {path}, which only a kubeadm patch may mount")),
            None => findings.refuse(
                MissingFile,
                format!("{user} names {path}, and no volume of that pod holds it"),
                "mount it with extraVolumes, as `etcd-handoff generate template` does",
            ),
        }
    }
}

fn is_input(flag: &str) -> bool {
    flag != "log-file" && INPUTS.split_whitespace().any(|ending| flag.ends_with(ending))
}

/// A path with a placeholder gets its value only on the machine.
fn is_literal_path(text: &str) -> bool {
    text.starts_with('/') && !planner::text::has_placeholder(text)
}

fn references(value: &Value) -> Vec<String> {
    let Some(fields) = value.as_object() else { return items(value).iter().flat_map(references).collect() };
    // Under `anonymous`, a `path` is a URL's path.
    let fields = fields.iter().filter(|(name, _)| *name != "anonymous");
    let found = fields.flat_map(|(name, field)| match field.as_str() {
        Some(path) if is_literal_path(path) && REFERENCES.split_whitespace().any(|it| it == name) => {
            vec![path.into()]
        }
        _ => references(field),
    });
    found.collect()
}
