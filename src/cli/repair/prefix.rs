//! The flags of `prefix migrate`, which are those of Gardener's registry-migrator.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;

use crate::etcd::{CredentialFlags, Credentials};
use crate::repair::prefix::{Mode, Options, PrefixReason, Prefixes};
use crate::report::UsageError;

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Where to save the snapshot; if the file exists, a numbered name beside it is used
    #[arg(long, value_name = "FILE", required_unless_present = "dry_run")]
    backup_file: Option<PathBuf>,
    /// Prefix of the keys to move
    #[arg(long, value_name = "PREFIX", default_value = "/registry/garden.sapcloud.io")]
    old_registry_prefix: String,
    /// What replaces that prefix
    #[arg(long, value_name = "PREFIX", default_value = "/registry-gardener")]
    new_registry_prefix: String,
    /// etcd members, separated by commas
    #[arg(long, value_name = "LIST", default_value = "http://localhost:2379")]
    endpoints: Vec<String>,
    /// Overwrite keys under the new prefix that hold another value
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "false",
          default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    force: bool,
    /// Delete the old keys once the copy is verified
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "false",
          default_missing_value = "true", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    delete: bool,
    /// Copy nothing, and delete the old keys: for when the new prefix is live
    #[arg(long)]
    delete_only: bool,
    /// Run the checks and count the keys, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Go on in spite of this refusal; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip_check: Vec<PrefixReason>,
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

impl Flags {
    pub fn into_options(self) -> Result<Options> {
        let usage = |mistake: &str| UsageError(mistake.into());
        let [cacert, cert, key] = [self.ca, self.cert, self.key]
            .map(|path| path.filter(|path| !path.is_empty()).map(PathBuf::from));
        ensure!(cert.is_some() == key.is_some(), usage("give both --cert and --key, or neither"));
        ensure!(
            !(self.delete_only && self.force),
            usage("--delete-only writes nothing, so it takes no --force")
        );
        let files = CredentialFlags { cacert, cert, key }.or(&self.credentials);
        Ok(Options {
            endpoints: super::endpoints(&self.endpoints, files.cacert.is_some())?,
            prefixes: Prefixes::new(&self.old_registry_prefix, &self.new_registry_prefix)?,
            credentials: Credentials::from_files(&files)?,
            mode: match (self.delete_only, self.delete) {
                (true, _) => Mode::DeleteOnly,
                (false, true) => Mode::Move,
                (false, false) => Mode::Copy,
            },
            force: self.force,
            backup_file: self.backup_file.filter(|_| !self.dry_run),
            skip_checks: self.skip_check,
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn parse(line: &str) -> Result<Options> {
        let words = ["migrate", "--backup-file=b"].into_iter().chain(line.split_whitespace());
        let matches = Flags::augment_args(clap::Command::new("migrate")).try_get_matches_from(words)?;
        Flags::from_arg_matches(&matches)?.into_options()
    }

    #[test]
    fn false_never_means_true() {
        for line in
            ["", "--force false --delete false", "--force=false --delete=0", "--force F --delete=False"]
        {
            let options = parse(line).unwrap();
            assert_eq!((options.force, options.mode), (false, Mode::Copy), "{line}");
        }
        for line in ["--force --delete", "--force=true --delete true", "--delete=1 --force T"] {
            let options = parse(line).unwrap();
            assert_eq!((options.force, options.mode), (true, Mode::Move), "{line}");
        }
        assert!(parse("--force maybe").is_err());
    }

    #[test]
    fn without_a_ca_a_bare_endpoint_is_plain() {
        let options = parse("--endpoints a:2379,b --ca= --cert= --key=").unwrap();
        assert_eq!(crate::text::list(options.endpoints), "http://a:2379, http://b:2379");
    }
}
