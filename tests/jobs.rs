//! The files in `jobs/`. The lab tries their permissions.

use std::path::Path;

use clients::kube::items;
use clients::{files, yaml};

/// Anyone may register the image's name, and these pods hold etcd's keys.
#[test]
fn no_job_pulls_its_image_and_no_rule_has_a_wildcard() {
    let paths = files::entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("jobs")).unwrap();
    let mut policies = Vec::new();
    for document in paths.iter().flat_map(|path| yaml::load(path).unwrap()) {
        let containers = items(&document.value["spec"]["template"]["spec"]["containers"]);
        policies.extend(containers.iter().map(|container| container["imagePullPolicy"].clone()));
        assert!(!document.value["rules"].to_string().contains('*'), "{}", document.text());
    }
    assert_eq!(policies, ["Never"; 3]);
}
