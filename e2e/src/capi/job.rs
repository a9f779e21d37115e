//! A Job's pod in a management cluster that has no nodes: its command, run on this host with its service account.

use anyhow::{Context, Result};
use clients::kube::{Resource, items};

use super::Management;
use crate::process::{self, Daemon};
use crate::{product, scratch};

/// In a mount namespace of its own, where the kubelet would have put the account's files.
const AS_A_POD: &str = r#"mount -t tmpfs pod /run
mkdir -p /run/secrets/kubernetes.io
cp -r "$1" /run/secrets/kubernetes.io/serviceaccount
shift
exec "$@""#;

/// Its output goes to `job.log`.
pub async fn start_pod(management: &Management, job: &str) -> Result<Daemon> {
    let address = Resource::new("batch/v1", "jobs").within("default").named(job);
    let pod =
        management.client.get(&address).await?.context("there is no such Job")?["spec"]["template"]["spec"]
            .take();
    let account = pod["serviceAccountName"].as_str().context("the Job has no service account")?;
    let token = management.kubectl(&["create", "token", account, "--duration=2h"], "").await?.ok()?.stdout;
    let directory = management.directory().join("serviceaccount");
    std::fs::create_dir_all(&directory)?;
    for (name, contents) in
        [("token", token.as_str()), ("namespace", "default"), ("ca.crt", &management.authority.certificate)]
    {
        std::fs::write(directory.join(name), contents)?;
    }
    let mut command = process::command("unshare");
    command.args(["--mount", "sh", "-ec", AS_A_POD, "pod"]).arg(directory).arg(product::binary()?);
    command.args(items(&pod["containers"][0]["args"]).iter().filter_map(|word| word.as_str()));
    let server = &management.client.access().server;
    command.env("HOME", "/nonexistent").env("KUBERNETES_SERVICE_PORT", "6443");
    command.env("KUBERNETES_SERVICE_HOST", server.host_str().context("the server has no host")?);
    Daemon::start(command, &scratch::logs()?.join("job.log"))
}
