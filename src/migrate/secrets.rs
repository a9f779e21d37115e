//! Creates a Cluster's Secrets in the management cluster, and keeps the way to its legacy hosts on one of them.

use anyhow::Result;
use clients::crash_point;
use clients::kube::{self, name_of};
use planner::gate::{Reason, Secret};
use serde_json::{Value, json};

use crate::capi::SecretPurpose;
use crate::capi::gate::management::Management;
use crate::ssh::Destination;

/// On the CA's Secret, which no GitOps tool manages: the `--legacy` hosts, for `decommission`.
const HOSTS_ANNOTATION: &str = "etcd-handoff/legacy-hosts";

/// Those of `wanted` that have yet to be written. Only the carried files may replace what is there.
pub async fn missing(management: &Management, wanted: Vec<Value>, has_a_cluster: bool) -> Result<Vec<Value>> {
    let [gate, files] =
        [SecretPurpose::Kubeconfig, SecretPurpose::Files].map(|it| management.name.secret(it));
    let mut due = Vec::new();
    for secret in wanted {
        let name = name_of(&secret);
        let is_foreign = match management.client.get::<Value>(&management.secrets().named(name)).await? {
            // Beside a Cluster, a missing gate may have been opened.
            None if name == gate && has_a_cluster => continue,
            None => false,
            Some(found) if name == gate && kube::read::<Secret>(&found)?.is_gate() => continue,
            Some(found) if found["data"] == secret["data"] => continue,
            Some(_) => name != files,
        };
        if is_foreign {
            let observed =
                format!("the Secret {}/{name} exists, and is not of this cluster", management.namespace);
            let fix = "choose another name or namespace; or delete that Secret, if no cluster uses it";
            return Err(Reason::ForeignSecret.refuse(observed, fix).into());
        }
        due.push(secret);
    }
    Ok(due)
}

pub async fn create(management: &Management, secrets: &[Value]) -> Result<()> {
    for secret in secrets {
        if name_of(secret) == management.name.secret(SecretPurpose::Files) {
            management.client.0.delete(&management.secrets().named(name_of(secret)), None).await?;
        }
        management.client.create_unless_present(&management.secrets(), secret).await?;
        crash_point::after("create-secret");
    }
    Ok(())
}

pub async fn note_hosts(management: &Management, hosts: &[Destination]) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {HOSTS_ANNOTATION: planner::text::joined(hosts, ",")}}});
    management
        .client
        .patch(&management.secrets().named(&management.name.secret(SecretPurpose::Ca)), &patch)
        .await
}

pub fn noted_hosts(ca: &Secret) -> Vec<Destination> {
    ca.annotation(HOSTS_ANNOTATION).unwrap_or_default().split(',').filter_map(|it| it.parse().ok()).collect()
}
