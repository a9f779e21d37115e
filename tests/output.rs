//! What a command does when its standard output cannot be written.

use std::fs::File;
use std::process::{Command, Stdio};

/// The exit status and standard error.
fn run(arguments: &[&str], output: impl Into<Stdio>) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_etcd-handoff"));
    let ran = command.env_clear().args(arguments).stdout(output).output().unwrap();
    (ran.status.code().unwrap(), String::from_utf8(ran.stderr).unwrap())
}

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_command_whose_result_is_its_output_fails_on_a_full_disk() {
    let manifest = ["storage", "migrate", "secrets", "--print-manifest=v1"];
    let as_json = [&manifest[..], &["--output=json"]].concat();
    for arguments in
        [&["man"][..], &["completions", "bash"], &["--help"], &["--version"], &manifest, &as_json]
    {
        assert_eq!(run(arguments, Stdio::null()), (0, String::new()), "{arguments:?}");
        let (status, errors) = run(arguments, full_disk());
        assert!(status == 1 && errors.contains("cannot write to standard output"), "{arguments:?}: {errors}");
    }
}

#[test]
fn a_reader_may_stop_early() {
    assert_eq!(run(&["man"], closed_pipe()), (0, String::new()));
}

#[test]
fn a_hook_does_not_fail_for_its_output() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "apiVersion: kubeadm.k8s.io/v1beta4\nkind: JoinConfiguration\n").unwrap();
    let hook = ["prekubeadm", "--config", config.path().to_str().unwrap(), "127.0.0.1:1", "--output=json"];
    assert_eq!(run(&hook, closed_pipe()).0, 0);
    let (status, errors) = run(&hook, full_disk());
    assert!(status == 0 && errors.contains("cannot write to standard output"), "{errors}");
}
