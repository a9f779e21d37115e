//! Where a Kubernetes API server keeps each resource.

use anyhow::Result;

use super::AnyMember;
use super::scan::KeyRange;

/// Built-in resources whose directory in etcd is not their plural.
const DIRECTORIES: &[(&str, &str)] = &[
    ("nodes", "minions"),
    ("services", "services/specs"),
    ("endpoints", "services/endpoints"),
    ("replicationcontrollers", "controllers"),
    ("ingresses", "ingress"),
];

/// Custom and aggregated resources lie under their group; built-in ones mostly do not.
pub async fn range_of(
    etcd: &AnyMember,
    prefix: &str,
    (group, plural): (&str, &str),
    is_custom: bool,
) -> Result<KeyRange> {
    let range = |directory: &str| KeyRange::under(format!("{prefix}/{directory}/").as_bytes());
    let under_group = range(&format!("{group}/{plural}"));
    let may_be_built_in = !is_custom && (!group.contains('.') || group.ends_with(".k8s.io"));
    if !may_be_built_in || under_group.count(etcd).await? > 0 {
        return Ok(under_group);
    }
    let special = DIRECTORIES.iter().find(|(it, _)| *it == plural);
    Ok(range(special.map_or(plural, |(_, directory)| directory)))
}
