//! The lab's commands. `e2e/run` builds and calls them.

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// The first process of a bare machine
    #[command(hide = true)]
    MachineInit,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::MachineInit => {
            anyhow::ensure!(std::process::id() == 1, "this runs only as a machine's first process");
            lab::kubelet::run()
        }
    }
}
