//! Medians with their spread, in Markdown tables.

use std::fmt;
use std::time::Duration;

pub fn seconds(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}

/// One measure over several runs.
#[derive(Debug, Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn of<T>(runs: &[T], measure: impl Fn(&T) -> f64) -> Self {
        Self(runs.iter().map(measure).collect())
    }

    pub fn seconds<T>(runs: &[T], measure: impl Fn(&T) -> Duration) -> Self {
        Self::of(runs, |run| measure(run).as_secs_f64())
    }

    pub fn push(&mut self, sample: f64) {
        self.0.push(sample);
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        match sorted.len() {
            0 => f64::NAN,
            count => f64::midpoint(sorted[(count - 1) / 2], sorted[count / 2]),
        }
    }

    /// `MEDIAN UNIT (LEAST–GREATEST)`. The range is left out where it would repeat the median.
    pub fn show(&self, decimals: usize, unit: &str) -> String {
        let ends = [f64::min, f64::max].map(|pick| self.0.iter().copied().fold(f64::NAN, pick));
        let [least, greatest, median] =
            [ends[0], ends[1], self.median()].map(|value| format!("{value:.decimals$}"));
        let median = format!("{median} {unit}").trim_end().to_owned();
        if least == greatest { median } else { format!("{median} ({least}–{greatest})") }
    }
}

#[derive(Debug, Clone)]
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        let row = |cell: fn(&&str) -> String| headings.iter().map(cell).collect();
        Self(vec![row(|heading| (*heading).into()), row(|_| "---".into())])
    }

    pub fn row(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.0.push(std::iter::once(label.into()).chain(cells).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|row| writeln!(f, "| {} |", row.join(" | ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_the_median_and_the_range() {
        assert_eq!(Samples(vec![9.0, 1.0, 2.0]).show(1, "s"), "2.0 s (1.0–9.0)");
        assert_eq!(Samples(vec![4.0, 1.0, 2.0, 9.0]).median(), 3.0);
        assert_eq!(Samples(vec![0.0, 0.0]).show(0, ""), "0");
    }
}
