//! What a kubelet's settings demand of its machine. A kubelet whose demand is not met exits, or starts no pod.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::capacity::number;
use crate::text;
use crate::version::Version;

/// What `protectKernelDefaults` expects, and otherwise the kubelet sets by itself.
pub const KERNEL_DEFAULTS: [(&str, &str); 6] = [
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
];
const REFUSES_CGROUP_V1_SINCE: Version = Version::new(1, 35, 0);

#[derive(Debug, Clone, PartialEq)]
pub enum Demand {
    KernelDefaults,
    NoSwap,
    CgroupV2,
    /// The container runtime must use the same driver.
    CgroupDriver {
        is_systemd: bool,
    },
    /// By the highest number among the reserved CPUs.
    Cpu(u32),
    NumaNode(u64),
    /// More memory than this many bytes.
    Memory(u64),
    Cgroup(String),
}

/// `flags` override the `settings`, which are a KubeletConfiguration.
pub fn demands(settings: &Value, flags: &BTreeMap<&str, &str>, version: Option<Version>) -> Vec<Demand> {
    let setting = |field: &str, flag: &str| {
        let stored = match &settings[field] {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            Value::Array(list) => Some(text::joined(list.iter().filter_map(Value::as_str), ",")),
            Value::Object(map) => Some(text::joined(
                map.iter().filter_map(|(name, it)| Some(format!("{name}={}", it.as_str()?))),
                ",",
            )),
            other => Some(other.to_string()),
        };
        flags.get(flag).map(ToString::to_string).or(stored).filter(|it| !it.is_empty())
    };
    let is_on = |field, flag| setting(field, flag).map(|it| text::is_on(&it));
    let switches = [
        (Demand::KernelDefaults, is_on("protectKernelDefaults", "protect-kernel-defaults").unwrap_or(false)),
        (Demand::NoSwap, is_on("failSwapOn", "fail-swap-on").unwrap_or(true)),
        (
            Demand::CgroupV2,
            is_on("failCgroupV1", "fail-cgroupv1").unwrap_or(version >= Some(REFUSES_CGROUP_V1_SINCE)),
        ),
    ];
    let mut all: Vec<_> =
        switches.into_iter().filter(|(_, is_on)| *is_on).map(|(demand, _)| demand).collect();
    // kubeadm makes an unset driver `systemd`.
    let is_systemd = setting("cgroupDriver", "cgroup-driver").is_none_or(|driver| driver == "systemd");
    all.push(Demand::CgroupDriver { is_systemd });

    let cpus = setting("reservedSystemCPUs", "reserved-cpus").unwrap_or_default();
    all.extend(cpus.split([',', '-']).filter_map(|it| it.trim().parse().ok()).max().map(Demand::Cpu));
    let reservations = settings["reservedMemory"].as_array().into_iter().flatten();
    all.extend(
        reservations
            .filter_map(|it| it["numaNode"].as_u64())
            .max()
            .filter(|it| *it > 0)
            .map(Demand::NumaNode),
    );

    let (enforced, mut memory) =
        (setting("enforceNodeAllocatable", "enforce-node-allocatable").unwrap_or_default(), 0.0);
    for owner in ["kube", "system"] {
        let (field, flag) = (format!("{owner}Reserved"), format!("{owner}-reserved"));
        let reserved = setting(&field, &flag).unwrap_or_default();
        memory +=
            reserved.split(',').find_map(|it| number(it.trim().strip_prefix("memory=")?)).unwrap_or_default();
        let cgroup = setting(&format!("{field}Cgroup"), &format!("{flag}-cgroup"));
        all.extend(cgroup.filter(|_| enforced.contains(&flag)).map(Demand::Cgroup));
    }
    all.extend((memory > 0.0).then_some(Demand::Memory(memory as u64)));
    all
}

impl Demand {
    /// Whether the usual machine images meet it, so that a plan need not mention it.
    pub fn is_usual(&self) -> bool {
        const SMALLEST_MACHINE: u64 = 2 << 30;
        match self {
            Self::NoSwap | Self::CgroupV2 | Self::CgroupDriver { is_systemd: true } | Self::Cpu(0 | 1) => {
                true
            }
            Self::Memory(bytes) => *bytes < SMALLEST_MACHINE,
            _ => false,
        }
    }

    /// The field that makes the demand.
    pub fn field(&self) -> &'static str {
        match self {
            Self::KernelDefaults => "protectKernelDefaults",
            Self::NoSwap => "failSwapOn",
            Self::CgroupV2 => "failCgroupV1",
            Self::CgroupDriver { .. } => "cgroupDriver",
            Self::Cpu(_) => "reservedSystemCPUs",
            Self::NumaNode(_) => "reservedMemory",
            Self::Memory(_) => "kubeReserved or systemReserved",
            Self::Cgroup(_) => "enforceNodeAllocatable",
        }
    }
}

impl std::fmt::Display for Demand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the kubelet's {} needs ", self.field())?;
        match self {
            Self::KernelDefaults => {
                write!(
                    f,
                    "the sysctls {}",
                    text::list(KERNEL_DEFAULTS.map(|(name, value)| format!("{name}={value}")))
                )
            }
            Self::NoSwap => f.write_str("swap to be off"),
            Self::CgroupV2 => f.write_str("cgroup v2"),
            Self::CgroupDriver { is_systemd } => write!(f, "containerd to have SystemdCgroup = {is_systemd}"),
            Self::Cpu(number) => write!(f, "a CPU number {number}"),
            Self::NumaNode(number) => write!(f, "a NUMA node {number}"),
            Self::Memory(bytes) => write!(f, "more than {} of memory", text::bytes(*bytes)),
            Self::Cgroup(path) => write!(f, "the cgroup {path}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Demand::*;
    use super::*;

    #[test]
    fn kubeadms_defaults_demand_nothing_unusual() {
        let all =
            demands(&json!({"cgroupDriver": "systemd"}), &BTreeMap::new(), Some(Version::new(1, 35, 0)));
        assert_eq!(all, [NoSwap, CgroupV2, CgroupDriver { is_systemd: true }]);
        assert!(all.iter().all(Demand::is_usual));
    }

    #[test]
    fn each_setting_makes_its_demand_unless_a_flag_overrides_it() {
        let settings = json!({
            "protectKernelDefaults": true, "failSwapOn": false, "cgroupDriver": "cgroupfs", "reservedSystemCPUs": "0,46-47",
            "reservedMemory": [{"numaNode": 0}, {"numaNode": 1}], "kubeReserved": {"cpu": "1", "memory": "8Gi"},
            "systemReserved": {"memory": "1Gi"}, "enforceNodeAllocatable": ["pods", "kube-reserved"],
            "kubeReservedCgroup": "/kube.slice", "systemReservedCgroup": "/unenforced",
        });
        let hardened = [
            KernelDefaults,
            CgroupDriver { is_systemd: false },
            Cpu(47),
            NumaNode(1),
            Cgroup("/kube.slice".into()),
            Memory(9 << 30),
        ];
        assert_eq!(demands(&settings, &BTreeMap::new(), None), hardened);
        let flags = [
            ("protect-kernel-defaults", "false"),
            ("reserved-cpus", ""),
            ("enforce-node-allocatable", ""),
            ("kube-reserved", "cpu=1"),
        ];
        assert_eq!(
            demands(&settings, &flags.into(), None),
            [CgroupDriver { is_systemd: false }, NumaNode(1), Memory(1 << 30)]
        );
    }
}
