//! Can the etcd that the kubeadm config describes join this cluster?

use clients::etcd::{View, quota};
use clients::kubeadm::cluster_config::kubernetes_version;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::process;
use planner::handoff::model::Check;
use planner::text;
use planner::version::Version;

use super::{Findings, Planned};

/// Earlier 3.5 releases leave promoted learners and removed members in the store that 3.6 reads.
const SAFE_BEFORE_3_6: Version = Version::new(3, 5, 26);
const SET_TAG: &str = "set etcd.local.imageTag in the ClusterConfiguration";

pub async fn joiner_etcd_version(config: &InitConfig) -> Result<Version, String> {
    let tag = match text(&config.etcd()["imageTag"]) {
        Some(tag) => tag.to_owned(),
        None => {
            let kubernetes = kubernetes_version(config.cluster());
            process::default_etcd_tag(kubernetes).await.map_err(|error| format!("{error:#}"))?
        }
    };
    tag.parse().map_err(|error| format!("the image tag {error}"))
}

pub fn judge(planned: &Planned, view: &View, findings: &mut Findings) {
    let config = planned.config;
    findings.judges([Check::EtcdConfig, Check::Quota, Check::EtcdVersionSkew, Check::EtcdPatchRelease]);
    if !config.cluster()["etcd"]["external"].is_null() {
        let observed = "the kubeadm config has etcd.external, so kubeadm would start no member here";
        findings.refuse(Check::EtcdConfig, observed, "remove etcd.external; the handoff makes etcd stacked");
    }
    if config.skips_phase("etcd/local") {
        let observed = "the kubeadm config skips the etcd phase, so kubeadm would start no member here";
        findings.refuse(Check::EtcdConfig, observed, "remove it from skipPhases");
    }
    for flag in ["force-new-cluster", "discovery", "discovery-srv", "config-file"] {
        if config.etcd_arg(flag).is_some_and(|value| value != "false") {
            let observed =
                format!("etcd.local.extraArgs has {flag}, with which etcd would not join this cluster");
            findings.refuse(Check::EtcdConfig, observed, "remove that argument");
        }
    }
    quota(config, view, findings);
    match &planned.etcd_version {
        Ok(joiner) => {
            versions(*joiner, &view.statuses().map(|status| status.version).collect::<Vec<_>>(), findings)
        }
        Err(cause) => findings.refuse(
            Check::EtcdVersionSkew,
            format!("the new etcd's version is unknown: {cause}"),
            SET_TAG,
        ),
    }
}

/// A learner over its quota raises NOSPACE for the whole cluster.
fn quota(config: &InitConfig, view: &View, findings: &mut Findings) {
    let quota = match config.etcd_arg("quota-backend-bytes").map(|value| (value, value.parse::<i64>())) {
        None | Some((_, Ok(0))) => quota::DEFAULT_BYTES,
        // A negative quota turns it off.
        Some((_, Ok(bytes))) => bytes.try_into().unwrap_or(u64::MAX),
        Some((value, Err(_))) => {
            let observed =
                format!("etcd.local.extraArgs has quota-backend-bytes {value:?}, which etcd cannot read");
            return findings.refuse(
                Check::EtcdConfig,
                observed,
                "write a number of bytes, such as \"8589934592\"",
            );
        }
    };
    let size = view.largest_db_bytes();
    if size + size / 10 > quota {
        findings.refuse(
            Check::Quota,
            format!(
                "the database has {}, and the new member's quota is {}; with less than 10% to spare it could stop all writes",
                text::bytes(size),
                text::bytes(quota)
            ),
            format!(
                "set quota-backend-bytes in etcd.local.extraArgs to \"{}\", or compact and defragment etcd",
                (size * 2).next_power_of_two().max(quota::DEFAULT_BYTES)
            ),
        );
    }
}

fn versions(joiner: Version, members: &[Version], findings: &mut Findings) {
    let (Some(&oldest), Some(&newest)) = (members.iter().min(), members.iter().max()) else { return };
    let same_minor = format!("{SET_TAG} to a {}.{} release", newest.major, newest.minor);
    if joiner.minors_ahead_of(newest) < 0 {
        let observed = format!("the new etcd is {joiner}, and cannot join members of the newer {newest}");
        findings.refuse(Check::EtcdVersionSkew, observed, same_minor);
    } else if joiner.minors_ahead_of(oldest) > 1 {
        let observed = format!(
            "the new etcd is {joiner} and a member is {oldest}; etcd does not support members two minor releases apart"
        );
        findings.refuse(
            Check::EtcdVersionSkew,
            observed,
            format!("{same_minor}, or upgrade the legacy etcd first"),
        );
    } else if joiner.minors_ahead_of(SAFE_BEFORE_3_6) > 0 && oldest < SAFE_BEFORE_3_6 {
        findings.refuse(
            Check::EtcdPatchRelease,
            format!("the new etcd is {joiner} and a member is {oldest}, whose stored member list can be wrong for 3.6"),
            format!("upgrade every legacy member to {SAFE_BEFORE_3_6} or later first, or {same_minor}"),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_joiner_may_be_one_minor_ahead_of_a_patched_cluster() {
        for (members, joiner, expected) in [
            ("3.5.16 3.5.30", "3.5.12", None),
            ("3.4.23", "3.5.30", None),
            ("3.5.26", "3.6.5", None),
            ("3.6.5", "3.7.0", None),
            ("3.5.30 3.5.25", "3.6.5", Some("etcd-patch-release")),
            ("3.4.23", "3.6.5", Some("etcd-version-skew")),
            ("3.5.30", "3.7.0", Some("etcd-version-skew")),
            ("3.6.5", "3.5.30", Some("etcd-version-skew")),
        ] {
            let mut findings = Findings::default();
            let parsed: Vec<_> = members.split(' ').map(|version| version.parse().unwrap()).collect();
            versions(joiner.parse().unwrap(), &parsed, &mut findings);
            assert_eq!(
                findings.refusals.first().map(|refusal| refusal.name()),
                expected,
                "{members} + {joiner}"
            );
        }
    }
}
