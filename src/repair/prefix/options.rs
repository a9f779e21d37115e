//! The flags of `prefix migrate`, which are those of Gardener's registry-migrator.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use clients::etcd::CredentialFlags;

use super::checks::PrefixReason;
use crate::output::report::UsageError;
use crate::repair::access::{self, Etcd};

const DEFAULT_ENDPOINT: &str = "http://localhost:2379";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to save the snapshot; if the file exists, a numbered name beside it is used
    #[arg(long, value_name = "FILE", required_unless_present = "dry_run")]
    backup_file: Option<PathBuf>,
    /// Prefix of the keys to move
    #[arg(long, value_name = "PREFIX", default_value = "/registry/garden.sapcloud.io")]
    pub old_registry_prefix: String,
    /// What replaces that prefix
    #[arg(long, value_name = "PREFIX", default_value = "/registry-gardener")]
    pub new_registry_prefix: String,
    /// etcd members, separated by commas [default: http://localhost:2379 if etcd is there, else this node's etcd]
    #[arg(long, value_name = "LIST")]
    endpoints: Vec<String>,
    /// Overwrite keys under the new prefix that hold another value, and delete those that have no source
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "false",
          default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub force: bool,
    /// Delete the old keys once the copy is verified
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "false",
          default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    delete: bool,
    /// Copy nothing, and delete the old keys: for when the new prefix is live
    #[arg(long)]
    delete_only: bool,
    /// Run the checks and count the keys, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go on in spite of this refusal; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub skip_check: Vec<PrefixReason>,
    #[command(flatten)]
    credentials: CredentialFlags,
    // Strings, since charts pass these empty when there is no TLS.
    /// The same as --etcd-cacert
    #[arg(long, value_name = "FILE")]
    ca: Option<String>,
    /// The same as --etcd-cert
    #[arg(long, value_name = "FILE")]
    cert: Option<String>,
    /// The same as --etcd-key
    #[arg(long, value_name = "FILE")]
    key: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Copy,
    /// Copy, then delete the old keys.
    Move,
    DeleteOnly,
}

impl Options {
    pub fn mode(&self) -> Result<Mode, UsageError> {
        match (self.delete_only, self.delete) {
            (true, _) if self.force => {
                Err(UsageError("--delete-only writes nothing, so it takes no --force".into()))
            }
            (true, _) => Ok(Mode::DeleteOnly),
            (false, true) => Ok(Mode::Move),
            (false, false) => Ok(Mode::Copy),
        }
    }

    /// `None` for a dry run.
    pub fn backup_file(&self) -> Option<&Path> {
        self.backup_file.as_deref().filter(|_| !self.dry_run)
    }

    fn credential_files(&self) -> Result<CredentialFlags> {
        let [cacert, cert, key] = [&self.ca, &self.cert, &self.key]
            .map(|path| path.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from));
        ensure!(cert.is_some() == key.is_some(), UsageError("give both --cert and --key, or neither".into()));
        Ok(CredentialFlags { cacert, cert, key }.or(&self.credentials))
    }

    pub async fn etcd(&self) -> Result<Etcd> {
        let (files, node) = (&self.credential_files()?, access::node_etcd());
        if !self.endpoints.is_empty() {
            return Etcd::named(&self.endpoints, files, node.as_ref());
        }
        let default = Etcd::named(&[DEFAULT_ENDPOINT.into()], files, None)?;
        // An operator who has set etcdctl's variable may take it to apply here too.
        match node.filter(|_| std::env::var_os("ETCDCTL_ENDPOINTS").is_none()) {
            Some(node) if default.is_absent().await => Etcd::of_node(&node, files),
            _ => Ok(default),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn parse(line: &str) -> Result<Options> {
        let words = ["migrate", "--backup-file=b"].into_iter().chain(line.split_whitespace());
        let matches = Options::augment_args(clap::Command::new("migrate")).try_get_matches_from(words)?;
        Ok(Options::from_arg_matches(&matches)?)
    }

    #[test]
    fn false_never_means_true() {
        for line in
            ["", "--force false --delete false", "--force=false --delete=0", "--force F --delete=False"]
        {
            let flags = parse(line).unwrap();
            assert_eq!((flags.force, flags.mode().unwrap()), (false, Mode::Copy), "{line}");
        }
        for line in ["--force --delete", "--force=true --delete true", "--delete=1 --force T"] {
            let flags = parse(line).unwrap();
            assert_eq!((flags.force, flags.mode().unwrap()), (true, Mode::Move), "{line}");
        }
        assert!(parse("--force maybe").is_err());
    }

    #[test]
    fn an_empty_file_name_is_none() {
        assert_eq!(
            parse("--ca= --cert= --key=").unwrap().credential_files().unwrap(),
            CredentialFlags::default()
        );
    }

    #[test]
    fn only_waivable_checks_can_be_skipped() {
        let skipped = parse("--skip-check quota,copy-incomplete").unwrap().skip_check;
        assert_eq!(skipped.into_iter().map(<&str>::from).collect::<Vec<_>>(), ["quota", "copy-incomplete"]);
        assert!(parse("--skip-check prefix-overlap").is_err());
    }
}
