//! The files in `jobs/`, and the output of `generate job`. The lab tries their permissions.

use std::path::Path;
use std::process::Command;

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

/// `REWRITE=1` writes the file instead, for review with `git diff`.
#[test]
fn generate_job_prints_what_is_pinned() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut now = String::new();
    for flags in [
        "--infrastructure=VSphere",
        "--whole-namespace --image=registry.example/job:1 --drain-legacy-workers --skip-check=stranded-pod",
        "--from=tests/golden/job-input.yaml --delete-legacy-nodes",
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_etcd-handoff"));
        let ran = command
            .current_dir(root)
            .args(["generate", "job", "prod"])
            .args(flags.split(' '))
            .output()
            .unwrap();
        assert!(ran.status.success(), "{ran:?}");
        now += &format!("# generate job prod {flags}\n{}", String::from_utf8(ran.stdout).unwrap());
    }
    let path = root.join("tests/golden/job.txt");
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(&path, &now).unwrap();
    }
    assert_eq!(now, std::fs::read_to_string(path).unwrap());
}
