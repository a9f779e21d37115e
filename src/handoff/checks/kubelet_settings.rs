//! Can this machine's kernel and image satisfy the cluster's kubelet settings?

use std::fs;
use std::path::Path;
use std::time::Duration;

use clients::kubeadm::cluster_config::kubernetes_version;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::{flags, parse_flags};
use clients::process::{self, Process};
use planner::handoff::model::Check::KubeletSettings;
use planner::kubelet::{self, Demand, KERNEL_DEFAULTS};
use planner::text;
use planner::version::Version;
use procfs::Current;

use super::{Findings, NewDisk, Planned};
use crate::handoff::cluster::legacy::{KUBELET_CONFIG, LegacyCluster};

const TIMEOUT: Duration = Duration::from_secs(10);
const CGROUPS: &str = "/sys/fs/cgroup";
/// From here on the kubelet takes the driver of a runtime that tells it, as containerd 2 does.
const ASKS_FOR_THE_DRIVER_SINCE: Version = Version::new(1, 31, 0);

pub async fn judge(planned: Option<&Planned<'_>>, legacy: &LegacyCluster, findings: &mut Findings) {
    let stored = legacy.document(KUBELET_CONFIG, "kubelet");
    let settings = planned.and_then(|planned| planned.config.kubelet()).unwrap_or(&stored);
    let mut given = planned.map(|planned| flags::owned(planned.config.kubelet_args())).unwrap_or_default();
    let version = kubernetes_version(planned.map_or(&legacy.config, |planned| planned.config.cluster()));
    let here = planned.filter(|planned| matches!(planned.disk, NewDisk::Here));
    let mut unit = String::new();
    if here.is_some() {
        unit = process::output_of("systemctl", &["cat", "kubelet"], TIMEOUT).await.unwrap_or_default();
        let words =
            unit.lines().filter(|line| !line.starts_with(['#', ';'])).flat_map(|it| it.split([' ', '"']));
        let words = words.filter(|word| !word.is_empty()).map(|word| &word[word.find("--").unwrap_or(0)..]);
        given.extend(flags::owned(parse_flags(words)));
        given.extend(flags::of_kubelet_from_operator().unwrap_or_default());
    }
    let given = given.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();

    for demand in kubelet::demands(settings, &given, version) {
        let Some(Planned { config, disk, .. }) = here else {
            if !demand.is_usual() {
                findings
                    .warn(KubeletSettings, format!("{demand}; prekubeadm refuses a machine without that"));
            }
            continue;
        };
        let Some(found) = unmet(&demand, config, &unit).await else { continue };
        let observed = format!("{demand}, and this machine has {found}");
        let mut fields = demand.field().split(" or ");
        if fields.any(|field| disk.may_patch("kubeletconfiguration", field, config)) {
            findings
                .warn(KubeletSettings, format!("{observed}, unless a kubeadm patch changes that setting"));
        } else {
            let fix = format!(
                "provide that on the machine before kubeadm runs; or change {} in the ConfigMap {KUBELET_CONFIG}",
                demand.field()
            );
            findings.refuse(KubeletSettings, observed, fix);
        }
    }
    findings.judges(here.map(|_| KubeletSettings));
}

/// What this machine has in place of what is demanded. The kubelet's `unit` may still change that as it starts.
async fn unmet(demand: &Demand, kubeadm: &InitConfig, unit: &str) -> Option<String> {
    let read = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let lacks = |path: String| (!Path::new(&path).exists()).then(|| "none".into());
    match demand {
        Demand::KernelDefaults if !unit.contains("sysctl") => {
            let differing = KERNEL_DEFAULTS.into_iter().filter_map(|(name, wanted)| {
                let value =
                    read(&format!("/proc/sys/{}", name.replace('.', "/"))).filter(|it| it != wanted)?;
                Some(format!("{name}={value}"))
            });
            Some(text::joined(differing, ", ")).filter(|it| !it.is_empty())
        }
        Demand::NoSwap if !unit.contains("swapoff") => {
            Some(format!("swap on {}", read("/proc/swaps")?.lines().nth(1)?.split_whitespace().next()?))
        }
        Demand::CgroupV2 => {
            Path::new(CGROUPS).join("memory/memory.limit_in_bytes").exists().then(|| "cgroup v1".into())
        }
        Demand::CgroupDriver { is_systemd } => {
            let config = containerds_config(kubeadm).await?;
            let tells_its_driver = !config.lines().any(|line| line == "version = 2");
            let drivers = config.lines().filter_map(|line| line.trim().strip_prefix("SystemdCgroup = "));
            let drivers: Vec<_> = drivers.map(flags::is_on).collect();
            let version = kubernetes_version(kubeadm.cluster());
            let is_settled = tells_its_driver && version.is_none_or(|it| it >= ASKS_FOR_THE_DRIVER_SINCE);
            (!is_settled && !drivers.is_empty() && !drivers.contains(is_systemd))
                .then(|| (!is_systemd).to_string())
        }
        Demand::Cpu(number) => lacks(format!("/sys/devices/system/cpu/cpu{number}")),
        Demand::NumaNode(number) => lacks(format!("/sys/devices/system/node/node{number}")),
        Demand::Memory(bytes) => {
            Some(procfs::Meminfo::current().ok()?.mem_total).filter(|total| total <= bytes).map(text::bytes)
        }
        Demand::Cgroup(path) if !unit.contains(path.trim_matches('/').trim_end_matches(".slice")) => {
            let places = ["", "/memory"].map(|controller| format!("{CGROUPS}{controller}/{path}"));
            let mut spellings = places.iter().flat_map(|place| [place.clone(), format!("{place}.slice")]);
            spellings.all(|place| !Path::new(&place).exists()).then(|| "none".into())
        }
        _ => None,
    }
}

/// The settings with which containerd runs. `None` if the kubelet uses another runtime.
async fn containerds_config(kubeadm: &InitConfig) -> Option<String> {
    let socket = text(&kubeadm.init()["nodeRegistration"]["criSocket"]);
    let running = Process::on_host_network("containerd").next();
    let given = flags::of_process(&running.filter(|_| socket.is_none_or(|it| it.contains("containerd")))?);
    let path = flags::last(&given, "config").or(flags::last(&given, "c"));
    let arguments =
        Vec::from_iter(path.into_iter().flat_map(|path| ["--config", path]).chain(["config", "dump"]));
    process::output_of("containerd", &arguments, TIMEOUT).await.ok()
}
