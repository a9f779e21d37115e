//! `--init-config`: fields that go into the InitConfiguration of every host.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clients::kubeadm::flags::{self, Flags};
use clients::kubeadm::init_config::InitConfig;
use clients::yaml;
use serde_json::{Value, json};

/// kubeadm would pass over any other with a warning that nobody reads.
const FIELDS: [&str; 6] =
    ["bootstrapTokens", "localAPIEndpoint", "nodeRegistration", "patches", "skipPhases", "timeouts"];
const OF_ONE_HOST: [&str; 2] = ["/nodeRegistration/name", "/localAPIEndpoint/advertiseAddress"];

pub fn load(path: &Path) -> Result<Value> {
    checked(yaml::load_mapping(path)?.value).with_context(|| format!("cannot use {}", path.display()))
}

fn checked(mut document: Value) -> Result<Value> {
    if let Some(pointer) = OF_ONE_HOST.iter().find(|it| document.pointer(it).is_some()) {
        bail!("{} would be the same on every host; remove it", pointer[1..].replace('/', "."));
    }
    let fields = document.as_object_mut().context("it is no mapping")?;
    fields.shift_remove("apiVersion");
    let kind = fields.shift_remove("kind");
    ensure!(kind.is_none_or(|it| it == "InitConfiguration"), "it is no InitConfiguration");
    match fields.keys().find(|name| !FIELDS.contains(&name.as_str())) {
        Some(name) => bail!("{name:?} is none of {}", FIELDS.join(", ")),
        None => Ok(document),
    }
}

/// A merge patch, but for the kubelet's flags, which go by their names.
pub fn merge(config: &mut InitConfig, fields: &Value) {
    let mut all = flags::owned(config.kubelet_args());
    json_patch::merge(config.init_mut(), fields);
    let given = flags::owned(config.kubelet_args());
    all.retain(|(name, _)| given.iter().all(|(other, _)| other != name));
    set_kubelet_flags(config, [all, given].concat());
}

pub fn set_kubelet_flags(config: &mut InitConfig, flags: Flags) {
    let flags = Vec::from_iter(flags.iter().map(|(name, value)| json!({"name": name, "value": value})));
    json_patch::merge(config.init_mut(), &json!({"nodeRegistration": {"kubeletExtraArgs": flags}}));
    let is_v1beta4 = config.init_is_v1beta4();
    clients::kubeadm::cluster_config::convert(config.init_mut(), is_v1beta4);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_that_would_be_lost_or_shared_is_an_error() {
        for (document, words) in [
            (json!({"nodeRegistraton": {}}), "\"nodeRegistraton\" is none of"),
            (json!({"kind": "ClusterConfiguration"}), "no InitConfiguration"),
            (json!({"nodeRegistration": {"name": "a"}}), "nodeRegistration.name would be the same"),
        ] {
            let error = checked(document).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn the_carried_kubelet_flags_stay_beside_those_of_either_api_version() {
        let text = "{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration}\n---\n\
                    {apiVersion: kubeadm.k8s.io/v1beta4, kind: InitConfiguration, \
                    nodeRegistration: {kubeletExtraArgs: [{name: a, value: old}, {name: b, value: old}]}}";
        for given in [json!({"b": "new"}), json!([{"name": "b", "value": "new"}])] {
            let mut config = InitConfig::parse(text.as_bytes()).unwrap();
            let file = json!({"apiVersion": "kubeadm.k8s.io/v1beta3", "nodeRegistration": {"kubeletExtraArgs": given}});
            merge(&mut config, &checked(file).unwrap());
            assert_eq!(
                (config.kubelet_args(), config.init_is_v1beta4()),
                (vec![("a", "old"), ("b", "new")], true)
            );
        }
    }
}
