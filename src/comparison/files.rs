//! The differences between the files that a static pod opens now, and those that it will open on a new machine.

use std::collections::BTreeSet;

use clients::kubeadm::{StaticPod, standard};
use clients::pki::Certificate;
use clients::yaml;
use planner::harm;
use serde_json::Value;

use super::change::{Area, Change};
use super::manifest::certificates_of;
use super::reach::{self, File};
use crate::handoff::checks::NewDisk;

/// A file that the new machine lacks is left to the check `missing-file`, and one of a dropped flag to that flag.
pub fn changes(area: Area, pod: &str, old: &StaticPod, (new, disk): (&StaticPod, &NewDisk)) -> Vec<Change> {
    let of_other_issuers = certificates_of_other_issuers(area, pod, old);
    let (old, new) = (reach::files(old, reach::read_here), reach::files(new, |path| disk.read(path)));
    let change = |file: &File| {
        let [had, has] = [file, successor(file, &old, &new)?].map(|it| it.content.as_deref().map(parts));
        let (had, has) = had.zip(has).filter(|(had, has)| had != has)?;
        let is_lessened = !had.is_subset(&has);
        let to = if is_lessened { "other content" } else { "that and more" };
        let setting = format!("{pod}'s file {}", file.path.display());
        let change = Change::of(area, setting, Some("what it holds here".into()), Some(to.into()));
        Some(change.harming(harm::of_file(&file.setting).filter(|_| is_lessened), &file.setting))
    };
    old.iter().filter_map(change).chain(of_other_issuers).collect()
}

/// A certificate with kubeadm's name for it is this node's own only if one of the cluster's CAs has signed it.
fn certificates_of_other_issuers(area: Area, name: &str, pod: &StaticPod) -> Vec<Change> {
    let pki = certificates_of(pod);
    let paths = ["ca.crt", "etcd/ca.crt", "front-proxy-ca.crt"].map(|file| pki.join(file));
    let paths = paths.into_iter().chain(pod.file("etcd-cafile"));
    let authorities: Vec<_> =
        paths.flat_map(|path| Certificate::load_bundle(&path).unwrap_or_default()).collect();
    let change = |(_, path): (&str, &str)| {
        let path = Some(pod.host_path(path)).filter(|path| standard::is_each_machines_own(path, &pki))?;
        let chain = Certificate::load_bundle(&path).ok()?;
        let is_kubeadms =
            chain.iter().any(|link| authorities.iter().any(|authority| link.is_signed_by(authority)));
        let setting = format!("the issuer of {name}'s certificate {}", path.display());
        let change = Change::of(area, setting, Some("another CA".into()), Some("the cluster's".into()));
        (!is_kubeadms)
            .then(|| change.noting("whoever trusts only the present one will reject the new machines"))
    };
    pod.flags().into_iter().filter_map(change).collect()
}

/// The new file with the same path, or else the one that has the same place among those of its setting.
fn successor<'a>(file: &File, old: &[File], new: &'a [File]) -> Option<&'a File> {
    let is_its_like =
        |it: &&File| it.setting == file.setting && it.named_by.is_some() == file.named_by.is_some();
    let place = old.iter().filter(is_its_like).position(|it| it.path == file.path)?;
    let mut likes = new.iter().filter(is_its_like);
    likes.clone().find(|it| it.path == file.path).or_else(|| likes.nth(place))
}

/// What a file says, however it is laid out: each value of a YAML file with its place, or each line of another.
/// The order of a list counts, since the first audit rule that matches wins, and the first key encrypts.
fn parts(content: &[u8]) -> BTreeSet<String> {
    fn leaves(place: String, value: &Value) -> Vec<String> {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                let fields = fields.iter().filter(|(name, _)| *name != "apiVersion");
                fields.flat_map(|(name, field)| leaves(format!("{place}/{name}"), field)).collect()
            }
            Value::Array(list) => list
                .iter()
                .enumerate()
                .flat_map(|(index, item)| leaves(format!("{place}/{index}"), item))
                .collect(),
            other => vec![format!("{place}={other}")],
        }
    }
    match yaml::parse_mapping(content) {
        Ok(document) => leaves(String::new(), &document.value).into_iter().collect(),
        Err(_) => {
            let text = String::from_utf8_lossy(content);
            text.trim_start_matches('\u{feff}')
                .lines()
                .map(str::trim)
                .filter(|it| !it.is_empty())
                .map(Into::into)
                .collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_does_not_count_and_the_order_of_rules_does() {
        let policy = parts(b"kind: Policy\nrules:\n- level: Metadata\n");
        assert_eq!(
            policy,
            parts(
                b"\xef\xbb\xbf# ours\r\n{\"rules\": [{\"level\": \"Metadata\"}], \"kind\": \"Policy\"}\r\n"
            )
        );
        assert!(policy.is_subset(&parts(b"kind: Policy\nrules: [{level: Metadata}, {level: None}]")));
        assert!(!policy.is_subset(&parts(b"kind: Policy\nrules: [{level: None}, {level: Metadata}]")));
        assert_eq!(parts(b"a,b\r\nc,d\r\n"), parts(b"c,d\na,b"));
    }
}
