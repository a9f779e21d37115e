//! Every check that runs before a handoff, and its result.

use planner::gate::Reason;
use planner::handoff::model::{Check, WarningName};
use planner::refusal::Refusal;
use serde::Serialize;

use crate::handoff::checks::Findings;

/// What a check needs, to run in full.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Needs {
    Cluster,
    Config,
    Template,
    /// The check runs here in part, and in full on the new machine.
    AlsoMachine,
    Machine,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Warning,
    Refused,
    Skipped,
    NeedsTemplate,
    OnNewMachine,
    NotRun,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckResult {
    pub name: &'static str,
    pub result: Verdict,
    pub description: &'static str,
    /// Whether the new machine repeats the check in more depth.
    pub again_on_new_machine: bool,
    pub warnings: Vec<String>,
    pub refusals: Vec<Refusal>,
}

fn all() -> Vec<(&'static str, Needs, &'static str)> {
    use Needs::*;
    vec![
        (Check::Quorum.into(), Cluster, "etcd has a quorum"),
        (Check::ClusterId.into(), Cluster, "all endpoints belong to one etcd cluster"),
        (Check::MemberUnhealthy.into(), Cluster, "every member answers"),
        (Check::UnstartedMember.into(), Cluster, "every member has started"),
        (Check::ForeignLearner.into(), Cluster, "etcd can take a learner"),
        (Check::Alarm.into(), Cluster, "etcd has no alarm"),
        (Check::DataEquality.into(), Cluster, "the members have the same data"),
        (Check::EtcdAuth.into(), Cluster, "etcd's users admit the new clients"),
        (Check::PeerUrl.into(), AlsoMachine, "the members' peer ports can be reached"),
        (Check::HandoffInProgress.into(), Cluster, "no other handoff is under way"),
        (Check::HandoffComplete.into(), Cluster, "the cluster has not been handed over before"),
        (Check::MemberCount.into(), Cluster, "the new etcd tolerates as many failures"),
        (Check::OutdatedAgent.into(), Cluster, "every armed `retire` suits this handoff"),
        (Check::NoCluster.into(), Cluster, "etcd holds a Kubernetes cluster"),
        (Check::ManagedControlPlane.into(), Cluster, "no KubeadmControlPlane owns the control plane"),
        (Check::LegacyApiServer.into(), AlsoMachine, "the legacy API servers are ready"),
        (Check::SecondEtcd.into(), Cluster, "all of the cluster's data is in this etcd"),
        (Check::OtherClients.into(), Cluster, "etcd holds no other client's keys"),
        (Check::CertificateValidity.into(), AlsoMachine, "the CAs and the serving certificates are valid"),
        (
            Check::SharedEndpoint.into(),
            AlsoMachine,
            "workers, kube-proxy and the network plugin use a shared endpoint",
        ),
        (
            WarningName::RunningSettings.into(),
            Cluster,
            "what runs is what is written, on every control plane",
        ),
        (
            Check::KubeletCertificates.into(),
            Cluster,
            "the API server will accept a new kubelet's certificate",
        ),
        (Check::KubeletSettings.into(), Machine, "its kernel and image satisfy the kubelet's settings"),
        (Check::NodeAdmission.into(), AlsoMachine, "the cluster admits new Nodes and their mirror pods"),
        (Check::AccessRules.into(), Cluster, "kubeadm brings back no deleted binding"),
        (WarningName::Workloads.into(), Cluster, "no workload or volume is tied to a legacy control plane"),
        (WarningName::WorkerWorkloads.into(), Cluster, "no workload or volume is tied to a legacy worker"),
        (Check::MissingFile.into(), AlsoMachine, "a new kubelet and its static pods have their files"),
        (Check::Encryption.into(), AlsoMachine, "each side can decrypt what the other writes"),
        (Check::AnonymousAuth.into(), AlsoMachine, "kubeadm's probes and joins are let in"),
        (Check::EtcdConfig.into(), Config, "kubeadm will start a member that can join"),
        (Check::EtcdVersionSkew.into(), Config, "the new etcd's version can join"),
        (Check::EtcdPatchRelease.into(), Config, "the legacy etcd is ready for that version"),
        (Check::Quota.into(), Config, "the data fits the new member's quota"),
        (Check::KubernetesVersionSkew.into(), Config, "the new Kubernetes version suits the cluster"),
        (Check::ServiceCidr.into(), Config, "the service CIDR stays"),
        (Check::PodCidr.into(), Config, "the Nodes' pod ranges stay, and there are enough"),
        (Check::DnsDomain.into(), Config, "the DNS domain stays"),
        (Check::ServiceAccountIssuer.into(), Config, "both sides accept each other's tokens"),
        (WarningName::ClientCa.into(), Config, "client certificates stay valid"),
        (Check::Hooks.into(), Template, "both hooks are there, and lead to etcd"),
        (Reason::TooFewReplicas.into(), Template, "the control plane has a replica for each new member"),
        (Reason::LiteralIdentity.into(), Template, "no two new machines share a name or an address"),
        (Check::EndpointHolder.into(), Template, "the endpoint has one address, and one holder"),
        (Check::HarmfulChange.into(), Config, "no change weakens or breaks the control plane"),
        (WarningName::Changes.into(), Config, "no setting changes"),
        (WarningName::AddOns.into(), Template, "the template installs no add-on"),
        (Check::SecondAddOn.into(), Template, "no add-on doubles what the cluster has"),
        (WarningName::ProviderNetwork.into(), Template, "the template shows no barrier to the legacy hosts"),
        (WarningName::ProviderSecrets.into(), Template, "the template holds no Secret"),
        (WarningName::BootstrapSize.into(), Template, "the bootstrap data fits the provider's limit"),
        (Check::KubeadmPreflight.into(), AlsoMachine, "kubeadm accepts the config and the machine"),
        (Check::DataDirectory.into(), Machine, "the machine has no etcd data yet"),
        (Check::DiskSpace.into(), Machine, "the data and a snapshot fit on its disk"),
        (Check::MemberName.into(), Machine, "its name is valid and free"),
        (Check::AdvertiseAddress.into(), Machine, "its address is its own, and free"),
        (Check::SourceAddress.into(), Machine, "its peer certificate covers its source address"),
        (Check::StaleCertificate.into(), Machine, "it has no certificate that does not fit"),
        (Check::EtcdCa.into(), Machine, "it and the members accept each other's certificates"),
        (Check::ClusterCa.into(), Machine, "it has the cluster's CA"),
        (Check::ServiceAccountKey.into(), Machine, "it has the cluster's service-account key"),
        (Check::AdmissionClosed.into(), Machine, "no Machine is being deleted for a retry"),
        (Check::NoOpenPlace.into(), Machine, "the handoff has a place for it"),
        (
            Check::NewApiServer.into(),
            Machine,
            "its API server reads every resource, and reaches every webhook",
        ),
        (Check::Endpoint.into(), Machine, "the endpoint leads to it"),
        (Check::Retirement.into(), Machine, "the legacy API servers have stopped"),
    ]
}

pub fn of(findings: &Findings, has_config: bool, has_template: bool) -> Vec<CheckResult> {
    let mut all = all();
    let found =
        findings.refusals.iter().map(Refusal::name).chain(findings.warnings.iter().map(|(name, _)| *name));
    for name in found {
        if all.iter().all(|(known, ..)| *known != name) {
            all.push((name, Needs::Cluster, ""));
        }
    }
    let line = |(name, needs, description): (&'static str, Needs, &'static str)| {
        let refusals: Vec<_> = findings.refusals.iter().filter(|it| it.name() == name).cloned().collect();
        let warnings: Vec<_> =
            findings.warnings.iter().filter(|it| it.0 == name).map(|it| it.1.clone()).collect();
        let result = match needs {
            _ if !refusals.is_empty() => Verdict::Refused,
            _ if findings.skipped.contains(name) => Verdict::Skipped,
            _ if !warnings.is_empty() => Verdict::Warning,
            _ if findings.judged.contains(name) => Verdict::Passed,
            Needs::Config if !has_config => Verdict::NeedsTemplate,
            Needs::Template if !has_template => Verdict::NeedsTemplate,
            Needs::AlsoMachine | Needs::Machine => Verdict::OnNewMachine,
            _ => Verdict::NotRun,
        };
        let again_on_new_machine = needs == Needs::AlsoMachine && result != Verdict::OnNewMachine;
        CheckResult { name, result, description, again_on_new_machine, warnings, refusals }
    };
    all.into_iter().map(line).collect()
}

impl CheckResult {
    pub fn summary(&self) -> String {
        let more = if self.again_on_new_machine { " (the new machine checks more)" } else { "" };
        format!("{}{more}", self.description)
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn nothing_passes_that_has_not_run() {
        let verdicts =
            |findings: &Findings| Vec::from_iter(of(findings, true, true).iter().map(|line| line.result));
        assert!(!verdicts(&Findings::default()).contains(&Verdict::Passed));
        let mut findings = Findings::default();
        findings.judges([Check::Quorum, Check::ClusterId, Check::MemberUnhealthy, Check::UnstartedMember]);
        findings.warn(Check::ClusterId, "w");
        findings.refuse(Check::MemberUnhealthy, "o", "f");
        findings.refuse(Check::UnstartedMember, "o", "f");
        findings.waive(&["unstarted-member"]);
        use Verdict::*;
        assert_eq!(verdicts(&findings)[..5], [Passed, Warning, Refused, Skipped, NotRun]);
    }

    #[test]
    fn the_list_and_the_manual_have_every_warning() {
        let manual = include_str!("../../docs/reference.md");
        let names = WarningName::VARIANTS.iter().map(<&str>::from);
        for name in names {
            assert!(all().iter().any(|(known, ..)| *known == name), "the list lacks {name}");
            assert!(manual.contains(&format!("| `{name}` |")), "the manual lacks {name}");
        }
    }
}
