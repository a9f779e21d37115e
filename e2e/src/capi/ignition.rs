//! Applies bootstrap data with Debian's Ignition, and boots the node into the unit that it wrote.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::tools::{cache, debian};

const PROGRAM: &str = "usr/lib/dracut/modules.d/30ignition/ignition";
/// Debian's build always ends by relabelling its files, and the node has no SELinux.
const SKIP_RELABELLING: &str = "policy=/etc/selinux/none/contexts/files; mkdir -p $policy; touch $policy/file_contexts; \
    echo SELINUXTYPE=none >/etc/selinux/config; ln -s /bin/true /usr/local/bin/setfiles";
/// Ignition enables a unit by a preset, which systemd would apply only in a machine's very first boot.
const APPLY: &str = "for stage in fetch-offline files; do \
    IGNITION_CONFIG_FILE=/run/config.ign /usr/local/bin/ignition -platform=file -root=/ -log-to-stdout -stage=$stage; \
    done; systemctl preset kubeadm.service";

pub(super) async fn boot(machine: &Machine, bootstrap_data: &str) -> Result<()> {
    let root = cache::once("ignition", |directory| debian::unpack("trixie", &["ignition"], directory))?;
    machine.write_with_mode("/usr/local/bin/ignition", std::fs::read(root.join(PROGRAM))?, 0o755)?;
    machine.write("/run/config.ign", in_spec_3(serde_json::from_str(bootstrap_data)?)?.to_string())?;
    machine.sh(SKIP_RELABELLING).await?;
    machine.sh(APPLY).await?;
    machine.reboot().await
}

/// Cluster API writes spec 2.3, which only Flatcar's build of Ignition converts by itself.
fn in_spec_3(mut config: Value) -> Result<Value> {
    ensure!(
        config["ignition"]["version"] == "2.3.0",
        "the data has the spec {}",
        config["ignition"]["version"]
    );
    for file in
        config["storage"]["files"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut)
    {
        ensure!(
            file.remove("filesystem") == Some(json!("root")),
            "{} is on another filesystem",
            file["path"]
        );
        file.insert("overwrite".into(), json!(true));
    }
    Ok(json!({"ignition": {"version": "3.0.0"}, "storage": config["storage"], "systemd": config["systemd"]}))
}
