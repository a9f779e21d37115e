//! Which changes to a component's flags weaken the cluster. Any other change is only named.

use std::collections::{BTreeMap, BTreeSet};

use crate::handoff::model::Check;
use crate::text::is_listed;

/// A component's flags, each with its values in order.
pub type Flags = BTreeMap<String, Vec<String>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Harm {
    #[strum(to_string = "that changes who can sign in")]
    Authentication,
    #[strum(to_string = "that changes who may do what")]
    Authorization,
    #[strum(to_string = "that weakens encryption")]
    Encryption,
    #[strum(to_string = "that weakens the audit log")]
    Audit,
    #[strum(to_string = "that breaks the control plane")]
    Breakage,
}

/// Which change to a flag does the harm.
#[derive(Debug, Clone, Copy)]
enum When {
    /// For a file, whose path may change. Its content is compared apart.
    Dropped,
    DroppedOrChanged,
    Differs,
    EntryLost,
    EntryAdded,
    /// For a list that, while it is unset, allows everything.
    Widened,
    TurnedOff,
    BelowTls13,
}

const RULES: [(&str, When, Harm); 13] = [
    (
        "authentication-config authentication-token-webhook-config-file client-ca-file *crl-file \
         kubelet-certificate-authority oidc-ca-file requestheader-client-ca-file token-auth-file *trusted-ca-file",
        When::Dropped,
        Harm::Authentication,
    ),
    ("oidc-* requestheader-*", When::DroppedOrChanged, Harm::Authentication),
    ("api-audiences service-account-issuer", When::EntryLost, Harm::Authentication),
    ("*client-cert-auth service-account-lookup", When::TurnedOff, Harm::Authentication),
    (
        "admission-control-config-file authorization-config authorization-webhook-config-file",
        When::Dropped,
        Harm::Authorization,
    ),
    ("allow-privileged authorization-mode", When::Differs, Harm::Authorization),
    ("enable-admission-plugins", When::EntryLost, Harm::Authorization),
    ("authorization-always-allow-paths disable-admission-plugins", When::EntryAdded, Harm::Authorization),
    ("use-service-account-credentials", When::TurnedOff, Harm::Authorization),
    ("encryption-provider-config", When::Dropped, Harm::Encryption),
    ("*cipher-suites", When::Widened, Harm::Encryption),
    ("tls-min-version", When::BelowTls13, Harm::Encryption),
    ("audit-log-path audit-policy-file audit-webhook-config-file", When::Dropped, Harm::Audit),
];
/// Flags that a file can take the place of. Whoever writes that file has chosen the new rules.
const SUCCESSORS: [(&str, &str); 2] = [
    ("oidc-*", "authentication-config"),
    ("authorization-mode authorization-webhook-config-file", "authorization-config"),
];

fn rule_for(flag: &str) -> Option<(When, Harm)> {
    RULES.iter().find(|(names, ..)| is_listed(names, flag)).map(|(_, when, harm)| (*when, *harm))
}

/// The harm of the change to one flag between two sets of flags.
pub fn of_flag(flag: &str, old: &Flags, new: &Flags) -> Option<Harm> {
    let (when, harm) = rule_for(flag)?;
    let succeeds = |(names, file): &(&str, &str)| {
        is_listed(names, flag) && new.contains_key(*file) && !old.contains_key(*file)
    };
    let (before, after) = (old.get(flag), new.get(flag));
    if before == after || (after.is_none() && SUCCESSORS.iter().any(succeeds)) {
        return None;
    }
    fn entries(values: Option<&Vec<String>>) -> BTreeSet<&str> {
        values.into_iter().flatten().flat_map(|it| it.split(',')).filter(|it| !it.is_empty()).collect()
    }
    let ends_with = |values: Option<&Vec<String>>, endings: &[&str]| {
        let last = values.and_then(|it| it.last()).map(|it| it.to_lowercase()).unwrap_or_default();
        endings.iter().any(|ending| last.ends_with(ending))
    };
    let is_off = |values| ends_with(values, &["false", "f", "0"]);
    let needs_tls_13 = |values| ends_with(values, &["13", "1.3"]);
    let (had, has) = (entries(before), entries(after));
    let does_harm = match when {
        When::Dropped => !had.is_empty() && has.is_empty(),
        When::DroppedOrChanged => !had.is_empty() && had != has,
        When::Differs => true,
        When::EntryLost => !had.is_subset(&has),
        When::EntryAdded => !has.is_subset(&had),
        When::Widened => !had.is_empty() && (has.is_empty() || !has.is_subset(&had)),
        When::TurnedOff => is_off(after) && !is_off(before),
        When::BelowTls13 => needs_tls_13(before) && !needs_tls_13(after),
    };
    does_harm.then_some(harm)
}

/// The harm of losing a part of the file that `flag` names, or of one that this file names.
pub fn of_file(flag: &str) -> Option<Harm> {
    rule_for(flag).map(|(_, harm)| harm)
}

/// The harm of a new value in the kubelet's configuration.
pub fn of_kubelet_setting(field: &str, new: Option<&str>) -> Option<Harm> {
    match (field, new?) {
        ("authentication.anonymous.enabled", "true") | ("readOnlyPort", _) => Some(Harm::Authentication),
        ("authorization.mode", "AlwaysAllow") => Some(Harm::Authorization),
        _ => None,
    }
}

/// The check that refuses a harmful change to `flag`. Some flags have one of their own.
pub fn check_for(flag: &str) -> Check {
    match flag {
        "encryption-provider-config" => Check::Encryption,
        "service-account-issuer" => Check::ServiceAccountIssuer,
        _ => Check::HarmfulChange,
    }
}

#[cfg(test)]
mod tests {
    use super::Harm::*;
    use super::*;

    fn flags(line: &str) -> Flags {
        let mut all = Flags::new();
        for (name, value) in line.split_whitespace().filter_map(|flag| flag.split_once('=')) {
            all.entry(name.into()).or_default().push(value.into());
        }
        all
    }

    #[test]
    fn only_the_weakening_direction_does_harm() {
        for (old, new, harm, reversed) in [
            ("audit-policy-file=/a", "", Some(Audit), None),
            ("audit-policy-file=/a", "audit-policy-file=/b", None, None),
            ("audit-log-maxage=30", "", None, None),
            (
                "oidc-required-claim=a=1 oidc-required-claim=b=2",
                "oidc-required-claim=b=2",
                Some(Authentication),
                Some(Authentication),
            ),
            ("oidc-issuer-url=https://a", "", Some(Authentication), None),
            ("oidc-issuer-url=https://a", "authentication-config=/a", None, None),
            (
                "service-account-issuer=a service-account-issuer=b",
                "service-account-issuer=a",
                Some(Authentication),
                None,
            ),
            ("client-cert-auth=true", "client-cert-auth=False", Some(Authentication), None),
            ("service-account-lookup=true", "", None, None),
            (
                "authorization-mode=Node,RBAC,Webhook",
                "authorization-mode=Node,RBAC",
                Some(Authorization),
                Some(Authorization),
            ),
            ("enable-admission-plugins=A,B", "enable-admission-plugins=B", Some(Authorization), None),
            ("enable-admission-plugins=A,B", "enable-admission-plugins=B,A", None, None),
            ("disable-admission-plugins=A", "disable-admission-plugins=A,B", Some(Authorization), None),
            ("tls-cipher-suites=A", "", Some(Encryption), None),
            ("cipher-suites=A", "cipher-suites=A,B", Some(Encryption), None),
            ("tls-min-version=VersionTLS12", "", None, None),
            ("tls-min-version=TLS1.3", "tls-min-version=TLS1.2", Some(Encryption), None),
            ("election-timeout=5000", "", None, None),
        ] {
            let flag = old.split('=').next().unwrap();
            let (old, new) = (flags(old), flags(new));
            assert_eq!(
                [of_flag(flag, &old, &new), of_flag(flag, &new, &old)],
                [harm, reversed],
                "{old:?} {new:?}"
            );
        }
    }
}
