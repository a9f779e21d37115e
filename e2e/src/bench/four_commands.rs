//! A whole move from a workstation.

use anyhow::Result;

use super::Samples;
use super::abort::REST;
use super::switch::table;
use crate::cluster::{Layout, Legacy, Settings};
use crate::network::isolated;
use crate::scenario::{FourCommands, Observed};

pub fn measure(runs: usize, bare: bool) -> Result<String> {
    let run = async || {
        let legacy =
            Legacy::start(&super::lab(bare).await?.0, Layout::Stacked(3), Settings::default()).await?;
        let FourCommands { commands, observed, .. } = FourCommands::run(&legacy, REST, |_| {}).await?;
        Ok((commands, observed))
    };
    let runs = (0..runs).map(|_| isolated("four-commands", run)).collect::<Result<Vec<_>>>()?;
    let each = [0, 1, 2, 3];
    let times = each.map(|at| Samples::seconds(&runs, |(commands, _)| commands[at].took).show(1, "s"));
    let stalls = each.map(|at| {
        Samples::seconds(&runs, |(commands, seen)| seen.longest_stall_during(&commands[at])).show(2, "s")
    });
    let sum = |count: fn(&Observed) -> usize| runs.iter().map(|(_, seen)| count(seen)).sum::<usize>();
    Ok(format!(
        "{}\nIn {} runs, {} writes were acknowledged, {} lost and {} refused. The longest stall at rest was {}.\n",
        table(
            ["`migrate`", "`switch`", "`finish`", "`decommission`"],
            &[("Time", times, ""), ("Longest stall", stalls, "0.15 s above rest")]
        ),
        runs.len(),
        sum(Observed::acknowledged),
        sum(|seen| seen.lost.len()),
        sum(|seen| seen.fresh.failures().len() + seen.kept.failures().len()),
        Samples::seconds(&runs, |(_, seen)| seen.longest_stall_at_rest()).show(2, "s"),
    ))
}
