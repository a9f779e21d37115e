//! The plan as Markdown, for a change request.

use planner::text;

use super::plan::Plan;
use crate::output::markdown::{escaped, prose, section, table};

pub fn of(plan: &Plan) -> String {
    let title = plan.facts.cluster.as_ref().map_or("Check of the cluster".into(), |name| {
        format!("Plan for moving {} into Cluster API", escaped(name))
    });
    let mut blocks = vec![format!("# {title}"), format!("**{}**", prose(&plan.conclusion))];
    blocks.push(text::joined(
        plan.facts.labelled().iter().map(|(label, value)| format!("- **{label}:** {}", escaped(value))),
        "\n",
    ));

    let refusals = plan.checks.iter().flat_map(|line| &line.refusals);
    let refusals =
        refusals.map(|it| format!("- **{}:** {}. Fix: {}", it.name(), prose(&it.observed), prose(&it.fix)));
    section(&mut blocks, "Refusals", text::joined(refusals, "\n"));
    let warnings = plan.checks.iter().flat_map(|line| {
        plan.warnings_beyond_changes(line).into_iter().map(|it| format!("- **{}:** {}", line.name, prose(it)))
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
