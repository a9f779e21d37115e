//! The pieces of a Markdown report. Values are escaped, so that they cannot become markup.

use planner::text;

pub fn section(blocks: &mut Vec<String>, title: &str, body: String) {
    if !body.is_empty() {
        blocks.extend([format!("## {title}"), body]);
    }
}

pub fn table(heads: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let lines = rows.map(|cells| format!("| {} |", cells.join(" | ")));
    text::joined(
        [format!("| {} |", heads.join(" | ")), "|---".repeat(heads.len()) + "|"].into_iter().chain(lines),
        "\n",
    )
}

/// Escapes a message, but keeps the commands in backticks as code.
pub fn prose(message: &str) -> String {
    let parts: Vec<_> = message.split('`').collect();
    let is_fit_for_code =
        |part: &&str| !part.is_empty() && !part.contains(|c: char| c == '|' || c.is_control());
    if parts.len().is_multiple_of(2)
        || !parts.iter().skip(1).step_by(2).all(is_fit_for_code)
        || parts[1..].iter().rev().skip(1).any(|it| it.is_empty())
    {
        return escaped(message);
    }
    parts
        .iter()
        .enumerate()
        .map(|(at, part)| if at % 2 == 1 { format!("`{part}`") } else { escaped(part) })
        .collect()
}

pub fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\n' => "<br>".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '#' | '$' | '@' => {
            format!("\\{c}")
        }
        _ if c.is_control() => " ".into(),
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_and_a_command_stays_code() {
        assert_eq!(escaped("a|b *c* <img>\n[x](y)"), r"a\|b \*c\* \<img\><br>\[x\](y)");
        assert_eq!(prose("run `a <b>` on *x*"), r"run `a <b>` on \*x\*");
        for odd in ["one ` <b>", "`a | b` <b>", "`a``<b>`"] {
            assert_eq!(prose(odd), escaped(odd));
        }
    }
}
