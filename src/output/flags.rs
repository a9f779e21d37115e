//! The flags that every command takes.

#[derive(Debug, Default, clap::Args)]
pub struct OutputFlags {
    /// What to print on standard output; logs go to standard error. Only `check` and `status --cluster` have markdown
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        default_value_t,
        value_name = "FORMAT",
        help_heading = "Output"
    )]
    pub output: Format,
    /// Also log each retry and observation
    #[arg(short, long, global = true, help_heading = "Output")]
    pub verbose: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Markdown,
}
