//! Reads metrics in Prometheus's text format.

use anyhow::Result;
use clients::kube::{Client, Request, Resource};

/// One line of a page of metrics.
pub struct Series<'a> {
    /// What stands between the braces.
    labels: &'a str,
    pub value: f64,
}

pub async fn read(api: &Client, address: &Resource) -> Result<String> {
    let page = api.send(Request::get(address)).await?;
    Ok(String::from_utf8(page).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// Every series of the metric `name`. A line that cannot be read is left out.
pub fn series<'a>(page: &'a str, name: &'a str) -> impl Iterator<Item = Series<'a>> {
    page.lines().filter_map(move |line| {
        let rest = line.strip_prefix(name)?;
        let (labels, numbers) = match rest.strip_prefix('{') {
            Some(labelled) => labelled.rsplit_once('}')?,
            None => ("", rest.strip_prefix(' ')?),
        };
        Some(Series { labels, value: numbers.split_whitespace().next()?.parse().ok()? })
    })
}

impl Series<'_> {
    /// The label's value as written, with any backslash escapes still in it.
    pub fn label(&self, name: &str) -> Option<&str> {
        let mut rest = self.labels;
        loop {
            let (label, quoted) = rest.split_once("=\"")?;
            let (value, after) = up_to_closing_quote(quoted)?;
            if label.trim_start_matches([',', ' ']) == name {
                return Some(value);
            }
            rest = after;
        }
    }
}

fn up_to_closing_quote(text: &str) -> Option<(&str, &str)> {
    let mut characters = text.char_indices();
    loop {
        match characters.next()? {
            (_, '\\') => _ = characters.next(),
            (end, '"') => return Some((&text[..end], &text[end + 1..])),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_readable_lines_of_that_very_metric_count() {
        let page =
            "# TYPE a counter\na 1\na{b=\"c\"} 1.5e+06 1700000000\na_sum 3\na2 4\na{b=\"c\"} x\na{b=\"c\na";
        assert_eq!(series(page, "a").map(|it| it.value).collect::<Vec<_>>(), [1.0, 1_500_000.0]);
    }

    #[test]
    fn a_value_cannot_pass_for_a_label() {
        let line =
            series(r#"a{path="/{x}, host=\"b\" \\",subhost="c",host="d",empty=""} 1"#, "a").next().unwrap();
        assert_eq!(["host", "empty", "x"].map(|name| line.label(name)), [Some("d"), Some(""), None]);
    }
}
