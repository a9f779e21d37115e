//! The kubelet's flags and configuration, now and on a new control plane.

use clients::kubeadm::flags::{self, Flags};
use clients::kubeadm::init_config::InitConfig;
use clients::yaml;
use planner::harm;
use planner::text::is_listed;

use crate::capi::allowlist::setting::{HIDDEN, Setting, has_user_or_query};
use crate::capi::legacy::flags::value_of;
use crate::capi::legacy::{Baseline, kubelet};
use crate::comparison::change::{Area, Change, Settings, leaves};
use crate::comparison::settings::consequence_of;
use crate::handoff::cluster::legacy::KUBELET_CONFIG;

const KUBELET_FILE: &str = "/var/lib/kubelet/config.yaml";
/// The fields of the kubelet's configuration that kubeadm fills in on each node.
const PER_NODE: &str = "address apiVersion containerRuntimeEndpoint kind providerID resolvConf";

pub fn changes(config: &InitConfig, baseline: &Baseline) -> Vec<Change> {
    let by_name = |side: &Flags| -> Settings {
        let names =
            side.iter().map(|(name, _)| name).filter(|it| !kubelet::SET_BY_KUBEADM.contains(&it.as_str()));
        names
            .filter_map(|name| Some((name.clone(), value_of(side, name).filter(|it| !it.is_empty())?)))
            .collect()
    };
    let (mut old, mut new) = (by_name(&baseline.kubelet), by_name(&flags::owned(config.kubelet_args())));
    super::workloads::drop_unchanged_labels(&mut old, &mut new);
    let explained = |(name, change): (String, Change)| {
        let dropped = change.from.as_ref().filter(|_| change.to.is_none());
        let cause = dropped.and_then(|value| kubelet::why_it_stays(&name, value, &baseline.node.identity()));
        let note = cause.or(consequence_of(&name)).map(Into::into);
        Change { note, ..change.showing(|it| Setting::Flag.shown(&name, it)) }
    };
    let of_flags = Change::among(Area::Kubelet, "kubelet --", &old, &new).into_iter().map(explained);
    of_flags.chain(of_the_file(config, baseline)).collect()
}

/// A new kubelet takes the cluster's `kubelet-config`, which some installers and operators bypass.
fn of_the_file(config: &InitConfig, baseline: &Baseline) -> Vec<Change> {
    let path = flags::last(&baseline.kubelet, "config").unwrap_or(KUBELET_FILE);
    let (stored, source) = match config.kubelet() {
        Some(own) => (own.clone(), "the config's KubeletConfiguration".into()),
        None => {
            (baseline.cluster.document(KUBELET_CONFIG, "kubelet"), format!("the ConfigMap {KUBELET_CONFIG}"))
        }
    };
    let Some(own) = yaml::load_mapping(path.as_ref()).ok().filter(|_| !stored.is_null()) else {
        return Vec::new();
    };
    let explained = |(name, change): (String, Change)| {
        let harm = harm::of_kubelet_setting(&name, change.to.as_deref());
        let shown =
            |it: &str| if name.contains("Header") || has_user_or_query(it) { HIDDEN } else { it }.to_owned();
        let note = format!("this node reads {path}, and a new one {source}");
        change.showing(shown).noting(note).harming(harm, "")
    };
    let changes =
        Change::among(Area::Kubelet, "the kubelet's ", &leaves("", &own.value), &leaves("", &stored));
    changes.into_iter().filter(|(name, _)| !is_listed(PER_NODE, name)).map(explained).collect()
}
