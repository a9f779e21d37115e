//! Cluster API's Docker provider gives a machine's whole bootstrap five minutes. In a handoff to several
//! machines, one may wait ten for its turn, and the last one's `postkubeadm` follows the handoff to its end.

use std::time::Duration;

use serde_json::{Value, json};

use super::documents::Documents;
use super::tree::value_at;

const ENOUGH: Duration = Duration::from_secs(3600);
/// The provider's canonical form of `ENOUGH`, so that GitOps sees no drift.
const ENOUGH_AS_TEXT: &str = "1h0m0s";

pub fn raise(documents: &mut Documents, warnings: &mut Vec<String>) {
    let kind = documents.machines.kind.clone();
    let Some(template) = documents.machine_template() else {
        if kind == "DevMachineTemplate" || kind == "DockerMachineTemplate" {
            warnings
                .push(format!("set bootstrapTimeout to {ENOUGH_AS_TEXT} in the control plane's {kind:?}"));
        }
        return;
    };
    let is_enough = |timeout: &Value| {
        timeout.as_str().and_then(|text| humantime::parse_duration(text).ok()).is_some_and(|it| it >= ENOUGH)
    };
    if let Some(timeout) = timeout_in(template).filter(|timeout| !is_enough(timeout)) {
        *timeout = json!(ENOUGH_AS_TEXT);
    }
}

/// The `bootstrapTimeout` field of a Docker machine template. `None` for any other provider or backend.
fn timeout_in(template: &mut Value) -> Option<&mut Value> {
    let machine = match template["kind"].as_str()? {
        "DockerMachineTemplate" => value_at(template, &["spec", "template", "spec"]),
        "DevMachineTemplate" => template.pointer_mut("/spec/template/spec/backend/docker")?,
        _ => return None,
    };
    Some(value_at(machine, &["bootstrapTimeout"]))
}

#[cfg(test)]
mod tests {
    use clients::yaml::{self, Document};

    use super::*;
    use crate::capi::ApiVersion;

    /// Raises the timeout, and returns the machine's spec.
    fn raised(prefix: &str, version: ApiVersion, spec: &Value) -> Value {
        let mut all = Documents::skeleton(&"prod".parse().unwrap(), prefix, version)
            .unwrap()
            .finish(&mut Vec::new())
            .unwrap();
        all.push(Document::new(json!({
            "kind": format!("{prefix}MachineTemplate"),
            "metadata": {"name": "prod-control-plane"},
            "spec": {"template": {"spec": spec}},
        })));
        let mut documents = Documents::parse(yaml::join(&all).as_bytes(), "prod").unwrap();
        raise(&mut documents, &mut Vec::new());
        documents.machine_template().unwrap()["spec"]["template"]["spec"].clone()
    }

    #[test]
    fn only_a_short_timeout_of_the_docker_provider_is_raised() {
        let timeout = |text: &str| json!({"bootstrapTimeout": text});
        let backend = |docker: Value| json!({"backend": {"docker": docker}});
        for version in [ApiVersion::V1beta1, ApiVersion::V1beta2] {
            assert_eq!(raised("Docker", version, &json!({})), timeout("1h0m0s"));
            assert_eq!(raised("Dev", version, &backend(timeout("20m0s"))), backend(timeout("1h0m0s")));
            let in_memory = json!({"backend": {"inMemory": {}}});
            for (prefix, spec) in [("Docker", timeout("2h0m0s")), ("Dev", in_memory), ("AWS", json!({}))] {
                assert_eq!(raised(prefix, version, &spec), spec);
            }
        }
    }
}
