//! The images of haproxy and keepalived, whose manifests name no command and mount the config elsewhere.

use std::process::Command;

use clients::kube::items;
use serde_json::{Value, json};

pub const HAPROXY: &str = "lab/haproxy:debian";
pub const HAPROXY_COMMAND: &str = "haproxy -W -db -f /usr/local/etc/haproxy/haproxy.cfg";
pub const KEEPALIVED: &str = "lab/keepalived:debian";
/// With `--vrrp` it never asks the host's kernel for IPVS.
const KEEPALIVED_COMMAND: &str =
    "keepalived --vrrp --dont-fork --log-console -f /usr/local/etc/keepalived/keepalived.conf";

/// Hides the machine's own configs and scripts, so that a file without a volume is missing, as in a container.
/// A mount point anywhere else would be made on the host.
const MOUNT: &str = r#"
command=$1; shift
mount --rbind / /mnt
for hidden in /usr/local/etc /etc/haproxy /etc/keepalived /etc/kubernetes /run; do mount -t tmpfs -o mode=755 pod $hidden; done
while [ $# -gt 0 ]; do
  case $2 in /usr/local/etc/* | /etc/* | /run/*) ;; *) echo "the lab cannot mount at $2"; exit 1 ;; esac
  if [ -d "/mnt$1" ]; then mkdir -p "$2"; else mkdir -p "${2%/*}"; touch "$2"; fi
  mount --bind "/mnt$1" "$2"
  shift 2
done
exec $command
"#;

/// A pod on the host's network. Each volume has a name, a path on the machine and one in the container.
pub fn static_pod(name: &str, image: &str, volumes: &[(&str, &str, &str)]) -> Value {
    let (volumes, mounts): (Vec<_>, Vec<_>) = volumes
        .iter()
        .map(|(name, path, at)| {
            (json!({"name": name, "hostPath": {"path": path}}), json!({"name": name, "mountPath": at}))
        })
        .unzip();
    let container = json!({"name": name, "image": image, "volumeMounts": mounts});
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "namespace": "kube-system"},
        "spec": {"hostNetwork": true, "containers": [container], "volumes": volumes},
    })
}

/// What the pod's image runs by itself, with the pod's hostPath volumes.
pub(super) fn default_command(pod: &Value) -> Option<Command> {
    let container = &pod["spec"]["containers"][0];
    let default = match container["image"].as_str()? {
        HAPROXY => HAPROXY_COMMAND,
        KEEPALIVED => KEEPALIVED_COMMAND,
        _ => return None,
    };
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", MOUNT, "pod", default]);
    for mount in items(&container["volumeMounts"]) {
        let volume = items(&pod["spec"]["volumes"]).iter().find(|it| it["name"] == mount["name"])?;
        command.args([volume["hostPath"]["path"].as_str()?, mount["mountPath"].as_str()?]);
    }
    Some(command)
}
