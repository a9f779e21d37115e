//! The flags that several commands share. The released `Options` are frozen, so later flags stand beside them.

use clap::{ArgMatches, Args, FromArgMatches};
use strum::VariantArray;

use crate::etcd::MemberId;
use crate::handoff::model::facts::Orders;
use crate::handoff::model::group::Wishes;
use crate::handoff::model::reason::{Check, ClusterCheck, FitCheck};
use crate::text;

#[derive(Debug, Args)]
pub struct WithExtras<Options: Args> {
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub extras: Extras,
}

#[derive(Debug, Clone, Default, Args)]
pub struct Extras {
    /// Never bind an API server's socket to loopback, and never pause its process. Some requests then fail
    #[arg(long, help_heading = "API server")]
    pub no_drain_or_pause: bool,
    #[command(flatten)]
    pub also_waived: AlsoWaived,
}

/// The names in `--skip-check` that are a [`Check`].
#[derive(Debug, Clone, Default)]
pub struct Waivers {
    pub checks: Vec<Check>,
}

/// The others. It adds no flag of its own.
#[derive(Debug, Clone, Default)]
pub struct AlsoWaived(pub Vec<ClusterCheck>, pub Vec<FitCheck>);

impl AlsoWaived {
    /// Every name that matters to the checks before a handoff.
    pub fn names_with(&self, waivers: &Waivers) -> Vec<&'static str> {
        waivers.checks.iter().map(Into::into).chain(self.1.iter().map(Into::into)).collect()
    }
}

#[derive(Debug, Clone, Default, Args)]
pub struct Replacements {
    /// Count this voter, which was added by hand since the handoff began, as a legacy member; may be repeated
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = member_id)]
    pub take_as_legacy: Vec<MemberId>,
}

fn member_id(text: &str) -> Result<MemberId, &'static str> {
    text.parse().map_err(|_| "write the member's hexadecimal ID, as `etcd-handoff status` shows it")
}

pub fn give(orders: &mut Orders, wishes: Wishes) {
    orders.policy.waived.extend(&wishes.waived);
    orders.also_waived.extend(&wishes.also_waived);
    orders.wishes = wishes;
}

pub fn wishes(waivers: &Waivers, replacements: &Replacements, extras: &Extras) -> Wishes {
    Wishes {
        waived: waivers.checks.iter().copied().collect(),
        also_waived: extras.also_waived.0.iter().copied().collect(),
        no_drain_or_pause: extras.no_drain_or_pause,
        take_as_legacy: replacements.take_as_legacy.iter().copied().collect(),
        ..Wishes::default()
    }
}

const FLAG: &str = "checks";

fn flag() -> clap::Arg {
    let flag = clap::Arg::new(FLAG).long("skip-check").value_name("NAME").value_delimiter(',');
    flag.action(clap::ArgAction::Append)
        .value_parser(waivable)
        .help("Go on although this check refuses; may be repeated")
}

fn waivable(name: &str) -> Result<String, String> {
    let released = Check::VARIANTS.iter().filter(|check| check.is_waivable()).map(<&str>::from);
    let later =
        ClusterCheck::VARIANTS.iter().map(<&str>::from).chain(FitCheck::VARIANTS.iter().map(<&str>::from));
    let names: Vec<_> = released.chain(later).collect();
    match name.parse::<Check>() {
        _ if names.contains(&name) => Ok(name.into()),
        Ok(_) => Err("this check cannot be skipped".into()),
        Err(_) => Err(format!("use one of {}", text::list(names))),
    }
}

fn names_in<T: std::str::FromStr>(matches: &ArgMatches) -> Vec<T> {
    let names = matches.try_get_many::<String>(FLAG).ok().flatten().into_iter().flatten();
    names.filter_map(|name| name.parse().ok()).collect()
}

/// Two types read the one flag, which clap cannot derive.
macro_rules! reads_the_flag {
    ($type:ty, $declare:expr, $read:expr) => {
        impl Args for $type {
            fn augment_args(command: clap::Command) -> clap::Command {
                command.args($declare.then(flag))
            }

            fn augment_args_for_update(command: clap::Command) -> clap::Command {
                Self::augment_args(command)
            }
        }

        impl FromArgMatches for $type {
            fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
                Ok($read(matches))
            }

            fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
                Self::from_arg_matches(matches).map(|read| *self = read)
            }
        }
    };
}

reads_the_flag!(Waivers, true, |matches| Waivers { checks: names_in(matches) });
reads_the_flag!(AlsoWaived, false, |matches| AlsoWaived(names_in(matches), names_in(matches)));
