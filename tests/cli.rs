//! The command line, as far as it can be tried without root or a cluster.

use std::process::Command;

use planner::handoff::model::Check;
use serde_json::Value;
use strum::VariantArray;

/// The exit status, standard output and standard error.
fn run(arguments: &[&str]) -> (i32, String, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_etcd-handoff")).env_clear().args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn config(contents: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    file
}

#[test]
fn prekubeadm_leaves_a_join_config_alone_even_after_a_usage_error() {
    let text = "\u{feff}---\r\napiVersion: kubeadm.k8s.io/v1beta4\r\nkind: JoinConfiguration\r\n";
    let file = config(text);
    let path = file.path().to_str().unwrap();
    let (status, output, _) = run(&["prekubeadm", "--config", path, "127.0.0.1:1", "--output", "json"]);
    assert_eq!(
        (status, &serde_json::from_str::<Value>(&output).unwrap()["outcome"]),
        (0, &"nothing-to-do".into())
    );
    assert_eq!(run(&["prekubeadm", "--config", path, "--typo"]).0, 2);
    assert_eq!(std::fs::read_to_string(path).unwrap(), text);
}

#[test]
fn a_usage_error_blocks_an_init_config_but_help_and_a_dry_run_do_not() {
    let file = config("kind: InitConfiguration\n");
    let flag = format!("--config={}", file.path().display());
    let is_blocked = || clients::kubeadm::block::is_set(file.path());
    assert_eq!(run(&["prekubeadm", &flag, "--help"]).0, 0);
    assert_eq!(run(&["prekubeadm", &flag, "--dry-run", "--typo"]).0, 2);
    assert!(!is_blocked());

    let (status, _, errors) = run(&["prekubeadm", &flag, "--skip-check", "data-equality"]);
    assert!(status == 2 && errors.contains("cannot be skipped"), "{errors}");
    assert!(is_blocked());
}

#[test]
fn a_failure_is_one_json_object_and_a_line_on_standard_error() {
    let file = config("a: [\n");
    let (status, output, errors) = run(&["check", "--config", file.path().to_str().unwrap(), "-o", "json"]);
    let output: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((status, &output["command"], &output["outcome"]), (1, &"check".into(), &"failed".into()));
    assert!(errors.contains(output["error"].as_str().unwrap()) && errors.contains("line 2"), "{errors}");
}

#[test]
fn the_man_page_and_the_completions_cover_nested_commands() {
    assert!(run(&["man"]).1.contains(".SH \"ETCD-HANDOFF MEMBER REPLACE\""));
    assert!(run(&["completions", "bash"]).1.contains("--learner-timeout"));
}

#[test]
fn the_reference_lists_every_refusal_and_marks_those_that_cannot_be_skipped() {
    for check in Check::VARIANTS {
        let row = format!("| `{check}` {}|", if check.is_waivable() { "" } else { "✱ " });
        assert!(include_str!("../docs/reference.md").contains(&row), "the reference lacks {row}");
    }
}
