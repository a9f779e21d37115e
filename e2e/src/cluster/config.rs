//! kubeadm configurations, in the API version that Cluster API picks for a Kubernetes version.

use serde_json::{Map, Value, json};

use crate::machine::Machine;
use crate::tools;

pub type Flags = Vec<(String, String)>;

/// `flags([("quota-backend-bytes", "16000000")])`
pub fn flags<const N: usize>(pairs: [(&str, &str); N]) -> Flags {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// What one side of a handoff, legacy or new, runs.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub kubernetes: &'static str,
    /// A version that `tools` lacks acts as a missing image.
    pub etcd: &'static str,
    /// `{name}`, `{address}` and `{ipv6}` in a value stand for the machine's own, except on a stacked joiner.
    pub etcd_flags: Flags,
    pub api_server_flags: Flags,
    /// A JSON merge patch for the ClusterConfiguration.
    pub cluster_patch: Value,
    /// The same for the InitConfiguration.
    pub init_patch: Value,
    /// Paths and contents, written on each machine before kubeadm runs. kubeadm keeps a CA that it finds.
    pub files: Vec<(String, String)>,
    /// Use v1beta3 also from Kubernetes 1.31.
    pub v1beta3: bool,
    /// Use kubeadm's default, RSA, also on bare machines. It costs seconds.
    pub rsa: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            kubernetes: tools::KUBERNETES,
            etcd: tools::ETCD,
            etcd_flags: Flags::new(),
            api_server_flags: Flags::new(),
            cluster_patch: json!({}),
            init_patch: json!({}),
            files: Vec::new(),
            v1beta3: false,
            rsa: false,
        }
    }
}

/// Writes the documents for one machine.
pub struct Author<'a> {
    pub settings: &'a Settings,
    pub machine: &'a Machine,
    /// `HOST:PORT`
    pub endpoint: &'a str,
}

impl Author<'_> {
    fn is_v1beta3(&self) -> bool {
        self.settings.v1beta3 || self.settings.kubernetes < "1.31"
    }

    fn document(&self, kind: &str, body: &Value) -> Value {
        let version = if self.is_v1beta3() { "v1beta3" } else { "v1beta4" };
        let mut document = json!({"apiVersion": format!("kubeadm.k8s.io/{version}"), "kind": kind});
        merge(&mut document, body);
        document
    }

    fn extra_args(&self, flags: &Flags) -> Value {
        let filled = flags.iter().map(|(name, value)| (name.clone(), fill_in(value, self.machine)));
        match () {
            () if flags.is_empty() => Value::Null,
            () if self.is_v1beta3() => {
                Value::Object(filled.map(|(name, value)| (name, value.into())).collect())
            }
            () => filled.map(|(name, value)| json!({"name": name, "value": value})).collect(),
        }
    }

    pub fn cluster(&self) -> Value {
        let settings = self.settings;
        let etcd = json!({"imageTag": format!("{}-0", settings.etcd), "extraArgs": self.extra_args(&settings.etcd_flags)});
        let mut cluster = self.document(
            "ClusterConfiguration",
            &json!({
                "clusterName": "lab",
                "kubernetesVersion": format!("v{}", settings.kubernetes),
                "controlPlaneEndpoint": self.endpoint,
                "networking": {"dnsDomain": "cluster.local", "podSubnet": "10.244.0.0/16", "serviceSubnet": "10.96.0.0/12"},
                "apiServer": {"extraArgs": self.extra_args(&settings.api_server_flags)},
                "etcd": {"local": etcd},
            }),
        );
        if self.machine.is_bare() && !settings.rsa {
            let (gate, field) = (
                json!({"featureGates": {"PublicKeysECDSA": true}}),
                json!({"encryptionAlgorithm": "ECDSA-P256"}),
            );
            merge(&mut cluster, if self.is_v1beta3() { &gate } else { &field });
        }
        merge(&mut cluster, &settings.cluster_patch);
        cluster
    }

    /// Like Cluster API's, it names neither the node nor its address.
    pub fn init(&self) -> Value {
        let mut init = self.document("InitConfiguration", &self.node());
        merge(&mut init, &json!({"localAPIEndpoint": {}}));
        merge(&mut init, &self.settings.init_patch);
        init
    }

    pub fn join(&self, token: &str, control_plane: bool) -> Value {
        let discovery =
            json!({"token": token, "apiServerEndpoint": self.endpoint, "unsafeSkipCAVerification": true});
        let mut join = self.document("JoinConfiguration", &self.node());
        let role = control_plane.then(|| json!({"localAPIEndpoint": {}}));
        merge(&mut join, &json!({"discovery": {"bootstrapToken": discovery}, "controlPlane": role}));
        join
    }

    /// What kubeadm must be told about this kind of machine.
    pub fn node(&self) -> Value {
        if self.machine.is_bare() {
            // Preflight needs a container runtime.
            return json!({"nodeRegistration": {}, "skipPhases": ["preflight"]});
        }
        let in_a_container =
            ["SystemVerification", "Swap", "FileContent--proc-sys-net-bridge-bridge-nf-call-iptables"];
        json!({"nodeRegistration": {"ignorePreflightErrors": in_a_container}})
    }
}

pub fn fill_in(template: &str, machine: &Machine) -> String {
    template
        .replace("{name}", machine.name())
        .replace("{address}", &machine.address().to_string())
        .replace("{ipv6}", &machine.ipv6_address().to_string())
}

/// Applies a JSON merge patch: objects merge, null deletes, anything else replaces.
pub fn merge(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return target.clone_from(patch) };
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { Map::new() };
    for (name, change) in changes {
        if change.is_null() {
            fields.shift_remove(name);
        } else {
            merge(fields.entry(name).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}

/// Each document after a `---`, as Cluster API writes them.
pub fn render(documents: &[Value]) -> String {
    documents.iter().flat_map(|document| ["---\n".into(), clients::yaml::to_string(document)]).collect()
}
