//! A slow link makes the moment in which leadership moves long enough for every run to meet it.

mod bare {
    use std::time::Duration;

    use lab::cluster::{Layout, Legacy};
    use lab::delay::Delay;
    use lab::scenario::Handoff;

    #[tokio::test]
    #[ignore = "slow: e2e/run scenarios"]
    async fn no_write_is_dropped_while_leadership_moves() -> anyhow::Result<()> {
        let legacy = Legacy::bare(Layout::Stacked(1)).await?;
        let first = legacy.first_machine().await?;
        let _delay = Delay::insert(&first, Duration::from_millis(65)).await?;
        let observed = Handoff::run(&legacy, &first, Duration::ZERO, &[]).await?.observed;
        observed.ensure_no_outage()
    }
}
