//! Flags, variables and URLs that are known to hold no credential.

use planner::text::is_listed;

use crate::capi::node_file::is_plain_path;

/// The last words of the flags that take a number.
const NUMBERS: &str = "adj burst bytes chance connection container containers core cost count entries files hostpath \
    images inflight interval ipv4 ipv6 learners limit maxage maxbackup maxsize megabytes nfs ops period pids pods \
    port qps rate retention sec seconds size slice snapshots streams subset syncs threshold timeout tolerance ttl v \
    validity wals workers";
/// The last words of the names that take a path. Any other name's path must begin in a usual place.
const PATHS: &str = "authority cafile certfile certificate config dir file keyfile kubeconfig manifest path";
const USUAL_PLACES: &str = "/data/ /dev/ /etc/ /home/ /mnt/ /opt/ /run/ /srv/ /tmp/ /usr/ /var/";

/// The flags of the control plane, the kubelet and etcd that take other text. `*` stands for any text.
const TEXT_FLAGS: &str = "address admission-control allow-metric-labels allowed-unsafe-sysctls api-audiences \
    audit-log-path authorization-always-allow-paths auto-compaction-retention cgroup-driver cgroup-root cloud-provider \
    cluster-dns cluster-domain cluster-name containerd-namespace controllers cors cors-allowed-origins \
    disabled-metrics enforce-node-allocatable etcd-prefix event-storage-*-limit \
    eviction-hard eviction-minimum-reclaim eviction-soft eviction-soft-grace-period external-cloud-volume-plugin \
    external-hostname feature-gates host-whitelist leader-elect-resource-lock leader-elect-resource-name \
    leader-elect-resource-namespace listen-*-urls log-level log-outputs log-rotation-config-json logger master metrics \
    oidc-client-id oidc-*-claim oidc-*-prefix oidc-issuer-url oidc-signing-algs peer-advertise-ip \
    requestheader-allowed-names requestheader-extra-headers-prefix requestheader-*-headers reserved-cpus \
    reserved-memory runtime-config service-account-issuer service-account-jwks-uri service-node-port-range \
    storage-backend strict-transport-security-directives tls-sni-cert-key topology-manager-scope v2-deprecation \
    vmodule watch-cache-sizes *-address *-address-types *-admission-plugins *-allowed-cn *-allowed-hostname \
    *-cgroup *-cgroups *-cidr *cipher-suites *-endpoint *-format *-manager-policy *-manager-policy-options *-mode \
    *-reserved *-size *-tracing-instance-id *-tracing-service-name *-type *-version";
/// etcd's `--auth-token` names a kind of token, and the files of its keys.
const AUTH_TOKEN_OPTIONS: &str = "simple jwt pub-key=/* priv-key=/* sign-method=* ttl=*";

/// The environment variables that are allowed, as [`normalized`] spells them.
const VARIABLES: &str = "aws-default-region aws-region godebug gogc gomaxprocs gomemlimit gotraceback lang no-proxy \
    etcd-unsupported-arch tz";
const PROXY_VARIABLES: &str = "all-proxy http-proxy https-proxy";

pub const KUBELET_PER_NODE: [&str; 4] = ["node-ip", "node-labels", "provider-id", "register-with-taints"];
pub const HIDDEN: &str = "a value that is not shown";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Flag,
    Variable,
}

impl Setting {
    pub fn is_allowed(self, name: &str, value: &str) -> bool {
        if self == Self::Flag { allows_flag(name, value) } else { allows_variable(name, value) }
    }

    /// The value for a message: hidden, unless it is known to hold no credential.
    pub fn shown(self, name: &str, value: &str) -> String {
        let describes_a_node = self == Self::Flag
            && (KUBELET_PER_NODE.contains(&name) || is_listed("name etcd-servers *-urls", name));
        match value {
            "" if self == Self::Flag => "empty".into(),
            _ if self.is_allowed(name, value) || (describes_a_node && !has_user_or_query(value)) => {
                value.into()
            }
            _ => HIDDEN.into(),
        }
    }
}

fn allows_flag(name: &str, value: &str) -> bool {
    let name = normalized(name);
    let last_word = name.rsplit('-').next().unwrap_or_default();
    is_switch(value)
        || is_duration(value)
        || is_path(&name, value)
        || (is_listed(NUMBERS, last_word) && value.parse::<f64>().is_ok())
        || (is_listed(TEXT_FLAGS, &name) && !has_user_or_query(value))
        // In this flag, `#` separates a resource from its servers, and is no URL fragment.
        || (name == "etcd-servers-overrides" && !has_user_or_query(&value.replace('#', " ")))
        || (name == "auth-token" && value.split(',').all(|option| is_listed(AUTH_TOKEN_OPTIONS, option)))
}

fn allows_variable(name: &str, value: &str) -> bool {
    let name = normalized(name);
    is_switch(value)
        || is_path(&name, value)
        || (is_listed(VARIABLES, &name) && !has_user_or_query(value))
        // A proxy's address may have user info without a scheme, which `has_user_or_query` can miss.
        || (is_listed(PROXY_VARIABLES, &name) && !value.contains(['@', '?', '#']))
        || name.strip_prefix("etcd-").is_some_and(|flag| allows_flag(flag, value))
}

/// Whether `text` holds a URL with user info, a query or a fragment, or `USER:PASSWORD@HOST`.
pub fn has_user_or_query(text: &str) -> bool {
    let after = |separator| text.split_once(separator).map_or("", |(_, rest)| rest);
    after("://").contains(['@', '?', '#']) || after(":").contains('@')
}

pub(super) fn is_switch(value: &str) -> bool {
    value.is_empty() || ["true", "false"].iter().any(|switch| value.eq_ignore_ascii_case(switch))
}

/// Whether the value is a Go duration, such as `1h30m` or `0.5s`.
fn is_duration(value: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit() || c == '.';
    let mut units = value.split(is_digit).filter(|unit| !unit.is_empty());
    value == "0"
        || (value.starts_with(is_digit)
            && !value.ends_with(is_digit)
            && units.all(|unit| is_listed("h m s ms us ns", unit)))
}

/// A leading slash is not enough to tell a path, because a base64 key can begin with one.
fn is_path(name: &str, value: &str) -> bool {
    let is_named_so = is_listed(PATHS, name.rsplit('-').next().unwrap_or_default());
    let is_in_usual_place = USUAL_PLACES.split_whitespace().any(|place| value.starts_with(place));
    (is_named_so && value.starts_with('/') && !has_user_or_query(value))
        || (is_in_usual_place && is_plain_path(value))
}

pub(super) fn normalized(name: &str) -> String {
    name.to_ascii_lowercase().replace('_', "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(is_allowed: fn(&str, &str) -> bool, expected: bool, settings: &str) {
        for setting in settings.split_whitespace() {
            let (name, value) = setting.split_once('=').unwrap();
            assert_eq!(is_allowed(name, value), expected, "{setting}");
        }
    }

    #[test]
    fn a_flag_is_allowed_only_if_its_name_and_value_are_of_a_known_kind() {
        let ordinary = "profiling=false event-ttl=1h30m v=2 audit-log-maxage=30 audit-log-path=- \
            audit-policy-file=/policy/audit.yaml oidc-issuer-url=https://id.example/realm oidc-username-prefix=oidc: \
            oidc-required-claim=email=a@example.com eviction-hard=memory.available<1Gi resolv-conf=/run/resolv.conf \
            etcd-servers-overrides=/events#https://a:2379,/pods#https://b:2379 \
            listen-metrics-urls=http://0.0.0.0:2381 auth-token=jwt,pub-key=/etc/a,sign-method=RS256";
        verdicts(allows_flag, true, ordinary);
        let doubtful = "peerPass=hunter2 pin=123456 oidc-client-secret=abc hook=https://hooks.example/T0KEN \
            oidc-issuer-url=https://id.example?key=1 master=https://T0KEN@api master=user:pw@api auth-token=abc \
            manifest-url-header=Authorization:abc signing-key=/9fKx2Qa discovery-token=12h3x";
        verdicts(allows_flag, false, doubtful);
    }

    #[test]
    fn a_variable_is_allowed_only_if_it_is_known() {
        let ordinary = "GOMAXPROCS=4 HTTPS_PROXY=http://proxy:3128 no_proxy=10.0.0.0/8,.svc KUBE_FEATURE_X=true \
            SSL_CERT_FILE=/certs/ca.pem ETCD_QUOTA_BACKEND_BYTES=4294967296";
        verdicts(allows_variable, true, ordinary);
        let doubtful = "HTTPS_PROXY=user:pw@host http_proxy=T0KEN@host DB_PASSWD=hunter2 DB_PIN=1234 \
            AWS_SECRET_ACCESS_KEY=/9fKx2Qa ETCD_DISCOVERY_PASSWORD=hunter2 APP_MODE=hunter2";
        verdicts(allows_variable, false, doubtful);
    }
}
