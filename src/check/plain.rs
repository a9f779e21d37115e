//! The plan as text: the findings, a count of the other checks, and then the plan itself.

use planner::text::{self, printable};

use super::checklist::{CheckResult, Verdict};
use super::plan::Plan;

/// The wording of each result in the summary line: for one check, and for several.
const COUNTED: [(Verdict, &str, &str); 7] = [
    (Verdict::Passed, "passed", "passed"),
    (Verdict::Refused, "refused", "refused"),
    (Verdict::Warning, "warned", "warned"),
    (Verdict::Skipped, "was skipped", "were skipped"),
    (Verdict::NeedsTemplate, "needs --template", "need --template"),
    (Verdict::OnNewMachine, "runs on the new machine", "run on the new machine"),
    (Verdict::NotRun, "did not run", "did not run"),
];

/// The first part of the output. With `--verbose`, etcd's members follow it.
pub fn findings_and_facts(plan: &Plan, is_verbose: bool) -> String {
    let refusals = plan.checks.iter().flat_map(|line| &line.refusals).map(ToString::to_string);
    let warnings = plan.checks.iter().flat_map(|line| {
        let own = plan.warnings_beyond_changes(line);
        let changes = line.warnings.len() - own.len();
        let pointer = format!("see {} under \"What will change\"", text::count(changes, "line"));
        let warnings = (changes > 0).then_some(pointer).into_iter().chain(own.into_iter().cloned());
        warnings.map(|warning| format!("warning ({}): {warning}", line.name))
    });
    let findings = Vec::from_iter(refusals.chain(warnings)).join("\n");
    let checks = if is_verbose { list(&plan.checks) } else { String::new() };
    let facts = Vec::from_iter(
        plan.facts.labelled().into_iter().map(|(label, value)| vec![format!("{label}:"), value]),
    );
    let blocks = [findings, count(&plan.checks, is_verbose), checks, text::table(&facts)];
    printable(&text::joined(blocks.iter().filter(|block| !block.is_empty()), "\n\n"))
}

pub fn tasks_and_conclusion(plan: &Plan) -> String {
    let mut lines = Vec::new();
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

fn count(checks: &[CheckResult], is_verbose: bool) -> String {
    let counts = COUNTED.iter().filter_map(|(result, one, several)| {
        let count = checks.iter().filter(|line| line.result == *result).count();
        (count > 0).then(|| format!("{count} {}", if count == 1 { one } else { several }))
    });
    let hint = if is_verbose { "" } else { " --verbose lists them." };
    format!("{}: {}.{hint}", text::count(checks.len(), "check"), text::list(counts))
}

/// A description states a requirement, so it is printed as a fact only if the check passed.
fn list(checks: &[CheckResult]) -> String {
    let row = |line: &CheckResult| {
        let remark = match line.result {
            Verdict::Passed => line.summary(),
            Verdict::Refused | Verdict::Warning | Verdict::Skipped => "see above".into(),
            _ => format!("passes if {}", line.summary()),
        };
        vec![String::new(), line.result.to_string(), line.name.into(), remark]
    };
    text::table(&Vec::from_iter(checks.iter().map(row)))
}
