//! The errors that kubeadm and the kubelet logged during a failed boot.

use std::time::Duration;

use clients::kubeadm::process::{errors_in, without_tokens};
use clients::{files, process};

use super::systemd;

const CLOUD_INIT_OUTPUT: &str = "/var/log/cloud-init-output.log";
/// Part of the line that `prekubeadm` logs on success. Output before the last such line is from an earlier
/// attempt.
const HAND_OVER: &str = "kubeadm init may start";
const MAX_CHARS: usize = 300;

/// The last error of kubeadm and of the kubelet, as far as their logs can be read.
pub async fn last() -> Vec<String> {
    let cloud_init = files::read(CLOUD_INIT_OUTPUT.as_ref()).unwrap_or_default();
    // Ignition runs kubeadm in a unit.
    let kubeadm = String::from_utf8_lossy(&cloud_init).into_owned() + &journal_of("kubeadm").await;
    let errors =
        [("kubeadm", of_kubeadm(&kubeadm)), ("the kubelet", of_kubelet(&journal_of("kubelet").await))];
    errors
        .into_iter()
        .filter_map(|(who, error)| Some(format!("{who} said: {}", fit_to_show(&error?))))
        .collect()
}

async fn journal_of(unit: &str) -> String {
    let arguments = ["--boot", "--unit", unit, "--lines=300", "--output=cat", "--no-pager"];
    match systemd::is_init() {
        true => {
            process::output_of("journalctl", &arguments, Duration::from_secs(3)).await.unwrap_or_default()
        }
        false => String::new(),
    }
}

fn of_kubeadm(output: &str) -> Option<String> {
    let (_, output) = output.rsplit_once(HAND_OVER)?;
    errors_in(output).into_iter().next().map(|error| error.to_string())
}

/// Until kubeadm has written its configuration, every kubelet fails for the lack of it.
fn of_kubelet(journal: &str) -> Option<String> {
    let (_, error) = journal.lines().rev().find_map(|line| line.split_once("\"command failed\" err="))?;
    let is_usual = error.contains("config.yaml") && error.contains("no such file");
    (!is_usual).then(|| error.trim_matches('"').to_owned())
}

fn fit_to_show(error: &str) -> String {
    without_tokens(error).chars().take(MAX_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_of_this_attempt_counts() {
        let earlier =
            "error: old\n[etcd-handoff 1.0s] this node is a learner; kubeadm init may start\n[init] Using\n";
        assert_eq!(of_kubeadm(earlier), None);
        let failed =
            format!("{earlier}error execution phase certs: bad abcdef.0123456789abcdef\nTo see the stack\n");
        assert_eq!(fit_to_show(&of_kubeadm(&failed).unwrap()), "error execution phase certs: bad TOKEN");

        let line =
            |error| format!("E1229 run.go:72] \"command failed\" err=\"{error}\"\nkubelet.service: Failed\n");
        let unconfigured = line("open /var/lib/kubelet/config.yaml: no such file or directory");
        assert_eq!(of_kubelet(&unconfigured), None);
        assert_eq!(
            of_kubelet(&(unconfigured + &line("unable to load client CA"))).unwrap(),
            "unable to load client CA"
        );
    }
}
