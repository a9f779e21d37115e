//! The plan as text.

use super::plan::Plan;
use crate::text;

pub fn heading(plan: &Plan) -> String {
    printable(&text::table(&Vec::from_iter(
        plan.facts().into_iter().map(|(label, value)| vec![format!("{label}:"), value]),
    )))
}

pub fn body(plan: &Plan) -> String {
    let rows: Vec<_> = plan
        .checks
        .iter()
        .map(|line| vec![line.result.to_string(), line.name.into(), line.summary()])
        .collect();
    let mut lines = vec!["\nChecks:".to_owned()];
    for (row, line) in text::table(&rows).lines().zip(&plan.checks) {
        lines.push(format!("  {row}"));
        lines.extend(line.warnings_to_print().iter().map(|warning| format!("      {warning}")));
        lines.extend(
            line.refusals
                .iter()
                .map(|it| format!("      {}\n      fix: {}", it.observed, it.fix.replace('\n', "\n    "))),
        );
    }
    if let Some(changes) = &plan.changes {
        lines.push("\nWhat will change:".into());
        lines.extend(changes.iter().map(|change| format!("  {change}")));
    }
    if let Some(tasks) = &plan.tasks {
        lines.push("\nWhat you must do, in order:".into());
        lines.extend((1..).zip(tasks).map(|(number, task)| format!("  {number:>2}. {task}")));
    }
    lines.push(format!("\n{}", plan.conclusion));
    printable(&lines.join("\n"))
}

/// Values come from the cluster and from files, and must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
