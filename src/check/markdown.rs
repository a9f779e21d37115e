//! The plan as Markdown, for a change request.

use super::plan::Plan;
use crate::text;

pub fn of(plan: &Plan) -> String {
    let title = plan.cluster.as_ref().map_or("Check of the cluster".into(), |name| {
        format!("Plan for moving {} into Cluster API", escaped(name))
    });
    let mut blocks = vec![format!("# {title}"), format!("**{}**", prose(&plan.conclusion))];
    blocks.push(text::joined(
        plan.facts().iter().map(|(label, value)| format!("- **{label}:** {}", escaped(value))),
        "\n",
    ));

    let refusals = plan.checks.iter().flat_map(|line| &line.refusals);
    let refusals =
        refusals.map(|it| format!("- **{}:** {}. Fix: {}", it.name(), prose(&it.observed), prose(&it.fix)));
    section(&mut blocks, "Refusals", text::joined(refusals, "\n"));
    let warnings = plan.checks.iter().flat_map(|line| {
        line.warnings_to_print().iter().map(|it| format!("- **{}:** {}", line.name, prose(it)))
    });
    section(&mut blocks, "Warnings", text::joined(warnings, "\n"));

    if let Some(changes) = &plan.changes {
        let value = |value: &Option<String>| value.as_deref().map_or("none".into(), escaped);
        let rows = changes.iter().map(|it| {
            vec![
                escaped(&it.setting),
                value(&it.from),
                value(&it.to),
                prose(it.note.as_deref().unwrap_or_default()),
            ]
        });
        section(&mut blocks, "What will change", table(&["Setting", "Now", "After", "Note"], rows));
    }
    let tasks =
        (1..).zip(plan.tasks.iter().flatten()).map(|(number, task)| format!("{number}. {}", prose(task)));
    section(&mut blocks, "What you must do, in order", text::joined(tasks, "\n"));
    let rows = plan
        .checks
        .iter()
        .map(|line| vec![line.name.into(), line.result.to_string(), prose(&line.summary())]);
    section(&mut blocks, "Checks", table(&["Check", "Result", "What it requires"], rows));
    blocks.join("\n\n")
}

fn section(blocks: &mut Vec<String>, title: &str, body: String) {
    if !body.is_empty() {
        blocks.extend([format!("## {title}"), body]);
    }
}

fn table(heads: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let lines = rows.map(|cells| format!("| {} |", cells.join(" | ")));
    text::joined(
        [format!("| {} |", heads.join(" | ")), "|---".repeat(heads.len()) + "|"].into_iter().chain(lines),
        "\n",
    )
}

/// A message, whose commands stay code.
fn prose(message: &str) -> String {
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

fn escaped(text: &str) -> String {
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
