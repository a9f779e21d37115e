//! Values as messages show them.

use std::fmt::Display;
use std::time::Duration;

pub fn joined<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let text = joined(items, ", ");
    if text.is_empty() { "none".into() } else { text }
}

/// The first few, and how many more there are.
pub fn first<T: Display>(items: impl IntoIterator<Item = T>, most: usize, separator: &str) -> String {
    let mut items = items.into_iter();
    let named = joined(items.by_ref().take(most), separator);
    match items.count() {
        0 => named,
        others => format!("{named}{separator}and {others} more"),
    }
}

/// What follows the last colon of an image's name, before any digest.
pub fn image_tag(image: &str) -> Option<&str> {
    image.split('@').next()?.rsplit(':').next()
}

/// A switch's value, in any of Go's spellings.
pub fn is_on(value: &str) -> bool {
    ["1", "t", "true"].iter().any(|on| value.eq_ignore_ascii_case(on))
}

/// "1 member", "3 members".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn bytes(size: u64) -> String {
    indicatif::BinaryBytes(size).to_string()
}

/// A duration in the form that the timeout flags take.
pub fn duration(duration: Duration) -> String {
    let whole = if duration.as_secs() > 0 { Duration::from_secs(duration.as_secs()) } else { duration };
    humantime::format_duration(whole).to_string()
}

/// An error with its causes, each said once.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = String::new();
    for cause in std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text += if text.is_empty() { "" } else { ": " };
            text += &cause;
        }
    }
    text
}

/// Replaces control characters, so that a value from the cluster or a file cannot inject terminal escapes.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

/// Rows with their columns aligned.
pub fn table(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column).unwrap_or(0)));
        joined(cells, "  ").trim_end().to_owned()
    };
    joined(rows.iter().map(line), "\n")
}

/// Whether a machine has yet to fill it in: Jinja's `{{ name }}`, Ignition's `${NAME}`, or `@@NAME@@` for sed.
pub fn has_placeholder(text: &str) -> bool {
    text.contains(['{', '$']) || text.contains("@@")
}

/// Whether `word` matches an entry of `list`. Entries are separated by spaces, and may have one `*` each.
pub fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|entry| match entry.split_once('*') {
        Some((start, end)) => word.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => entry == word,
    })
}
