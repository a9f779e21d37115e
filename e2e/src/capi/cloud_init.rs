//! Hands bootstrap data to real cloud-init, which Cluster API's Docker provider only imitates.

use anyhow::Result;

use crate::machine::Machine;
use crate::process::Daemon;
use crate::tools::{cache, debian};

const SEED: &str = "/var/lib/cloud/seed/nocloud";
const FINISHED: &str = "/run/cloud-init-finished";
const PACKAGES: &str = "cloud-init python3-certifi python3-chardet python3-charset-normalizer python3-configobj \
    python3-idna python3-jinja2 python3-json-pointer python3-jsonpatch python3-markupsafe python3-requests \
    python3-six python3-urllib3 python3-yaml";
/// It reads the seed directory and no metadata service, and runs only the modules that Cluster API's data needs.
const CONFIG: &str = "\
datasource_list: [NoCloud]
datasource: {NoCloud: {fs_label: null}}
network: {config: disabled}
log_basic: false
system_info: {distro: debian}
cloud_init_modules: [write-files]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user]
";

/// What the bootstrap commands printed, once cloud-init has ended.
pub fn output_of(machine: &Machine) -> Result<String> {
    anyhow::ensure!(machine.exists(FINISHED), "cloud-init is still running on {}", machine.name());
    Ok(std::fs::read_to_string(machine.logs().join("cloud-init-output.log"))?)
}

/// `None` while cloud-init runs.
pub fn has_succeeded(machine: &Machine) -> Option<bool> {
    machine.read(FINISHED).ok().filter(|status| !status.is_empty()).map(|status| status == "0\n")
}

/// Runs cloud-init's stages in the order of its units.
pub(super) fn start(machine: &Machine, user_data: &str) -> Result<Daemon> {
    let name = machine.name();
    machine.write("/etc/cloud/cloud.cfg", CONFIG)?;
    machine.write(&format!("{SEED}/meta-data"), format!("instance-id: {name}\nlocal-hostname: {name}\n"))?;
    machine.write(&format!("{SEED}/user-data"), user_data)?;
    let stages = format!(
        r#"for stage in "init --local" init "modules --mode=config" "modules --mode=final"; do "$@" $stage; done; echo $? >{FINISHED}"#
    );
    let mut command = machine.command(&["sh", "-c", &stages, "stages"])?;
    if machine.is_bare() {
        let packages: Vec<_> = PACKAGES.split_whitespace().collect();
        let suite = debian::host_suite()?;
        let unpack = |directory: &std::path::Path| debian::unpack(&suite, &packages, directory);
        let root = cache::once(&format!("cloud-init-{suite}"), unpack)?;
        command
            .env("PYTHONPATH", root.join("usr/lib/python3/dist-packages"))
            .arg(root.join("usr/bin/cloud-init"));
    } else {
        // Debian's settings would send the commands' output elsewhere.
        machine.write("/etc/cloud/cloud.cfg.d/05_logging.cfg", "")?;
        command.arg("cloud-init");
    }
    Daemon::start(command, &machine.logs().join("cloud-init-output.log"))
}
