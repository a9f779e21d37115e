//! Would kubeadm stop, after etcd has been changed for it?

use std::path::Path;

use clients::kubeadm::cluster_config::kubernetes_version;
use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::process::{self, Depth, PrintedError};
use clients::kubeadm::{flags, parse_flags};
use clients::{files, yaml};
use planner::handoff::model::Check::KubeadmPreflight;
use planner::handoff::model::NewNode;

use super::findings::Findings;

/// Cluster API's Docker provider adds these to kubeadm's command line, where no hook can see them.
const IGNORED_IN_A_CONTAINER: [&str; 3] =
    ["SystemVerification", "Swap", "FileContent--proc-sys-net-bridge-bridge-nf-call-iptables"];
const IGNITION_SCRIPT: &str = "/etc/kubeadm.sh";

pub async fn of_this_machine(config: &InitConfig, node: &NewNode, dry_run: bool, findings: &mut Findings) {
    let mut config = config.clone();
    config.init_mut()["nodeRegistration"]["name"] = node.name.as_str().into();
    config.init_mut()["localAPIEndpoint"]["advertiseAddress"] = node.address.to_string().into();
    let depth = match (config.skips_phase("preflight"), dry_run) {
        (true, _) => Depth::Config,
        (false, true) => Depth::Machine,
        (false, false) => {
            tracing::info!("running kubeadm's preflight checks, which also pull its images");
            Depth::Images
        }
    };
    ask(&config, depth, &ignored_on_the_command_line(), findings).await;
}

/// This node's kubeadm can validate a config only for its own minor release.
pub async fn of_the_config(config: &InitConfig, findings: &mut Findings) {
    let planned = kubernetes_version(config.cluster());
    if process::version()
        .await
        .ok()
        .zip(planned)
        .is_some_and(|(own, planned)| planned.minors_ahead_of(own) == 0)
    {
        ask(config, Depth::Config, &[], findings).await;
    }
}

async fn ask(config: &InitConfig, depth: Depth, ignored: &[String], findings: &mut Findings) {
    let failures = match process::preflight(&yaml::join(&config.documents), depth).await {
        Ok(failures) => failures,
        Err(error) => return findings.warn(KubeadmPreflight, format!("kubeadm was not asked: {error:#}")),
    };
    findings.judges([KubeadmPreflight]);
    let is_ignored = |failure: &PrintedError| {
        let names = |check: &String| ignored.iter().any(|it| it == "all" || it.eq_ignore_ascii_case(check));
        failure.check.as_ref().is_some_and(names)
    };
    for failure in failures.iter().filter(|failure| !is_ignored(failure)) {
        let fix = match &failure.check {
            Some(check) => {
                format!("fix that on the machine, or add {check} to nodeRegistration.ignorePreflightErrors")
            }
            None => "correct the kubeadm config, or the template that wrote it".into(),
        };
        findings.refuse(KubeadmPreflight, format!("kubeadm init would stop: {failure}"), fix);
    }
}

fn ignored_on_the_command_line() -> Vec<String> {
    let script = files::read(IGNITION_SCRIPT.as_ref()).unwrap_or_default();
    let script = String::from_utf8_lossy(&script);
    let given = parse_flags(script.split_whitespace());
    let given = flags::last(&given, "ignore-preflight-errors").into_iter().flat_map(|list| list.split(','));
    let in_a_container = IGNORED_IN_A_CONTAINER.into_iter().filter(|_| Path::new("/kind").is_dir());
    given.chain(in_a_container).map(Into::into).collect()
}
