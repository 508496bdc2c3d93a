//! A comparison as people read it, on a terminal or in a pull request.

use bytesize::ByteSize;
use enginery_base::terminal::table;
use enginery_model::counted;
use serde_json::Value;

use super::comparison::{Action, Change, Comparison, Entry};

fn action_label(job: &Entry) -> String {
    let action = format!("{:?}", job.action).to_lowercase();
    if job.ok || job.action == Action::Fail { action } else { format!("{action} (would fail)") }
}

/// Gives the size of the job's engine and the memory to serve it, if it has a plan.
fn size_label(job: &Entry) -> String {
    match &job.plan {
        Some(plan) => {
            format!("{}, {} to serve", ByteSize(plan.contents.bytes), ByteSize(plan.memory.serve_bytes))
        }
        None => String::new(),
    }
}

fn describe_change(change: &Change) -> String {
    format!(
        "{}: {} → {}",
        change.key,
        describe_value(change.from.as_ref()),
        describe_value(change.to.as_ref())
    )
}

fn describe_value(value: Option<&Value>) -> String {
    match value {
        None => "unset".into(),
        Some(Value::String(text)) => format!("{text:.100}"),
        Some(value) => format!("{:.100}", value.to_string()),
    }
}

impl Comparison {
    fn changed_jobs(&self) -> impl Iterator<Item = &Entry> {
        self.jobs.iter().filter(|job| job.action != Action::Unchanged)
    }
}

pub fn text(comparison: &Comparison) -> String {
    let mut rows = vec![["JOB", "ACTION", "ENGINE", "CHANGES"].map(String::from)];
    for job in &comparison.jobs {
        let mut changes = job.changes.iter().map(describe_change);
        rows.push([job.name.clone(), action_label(job), size_label(job), changes.next().unwrap_or_default()]);
        rows.extend(changes.map(|change| [String::new(), String::new(), String::new(), change]));
    }
    let warnings: String =
        comparison.warnings.iter().map(|warning| format!("\nwarning: {warning}")).collect();
    format!(
        "{}\n{} of {} would change from {}{warnings}",
        table(&rows),
        comparison.changed_jobs().count(),
        counted(comparison.jobs.len(), "job"),
        comparison.against
    )
}

pub fn markdown(comparison: &Comparison) -> String {
    let changed = comparison.changed_jobs().count();
    let total = counted(comparison.jobs.len(), "job");
    let mut lines = vec![
        format!("### Enginery: {changed} of {total} would change from {}", code_span(&comparison.against)),
        String::new(),
    ];
    if changed > 0 {
        lines.extend(["| job | action | engine | changes |".into(), "|---|---|---|---|".into()]);
        lines.extend(comparison.changed_jobs().map(|job| {
            let changes: Vec<String> = job
                .changes
                .iter()
                .map(describe_change)
                .map(|change| code_span(&change).replace('|', "\\|"))
                .collect();
            format!(
                "| {} | {} | {} | {} |",
                code_span(&job.name),
                action_label(job),
                size_label(job),
                changes.join("<br>")
            )
        }));
        lines.push(String::new());
    }
    for problem in comparison.all_problems() {
        lines.push(format!(
            "- **Error:** {}<br>Hint: {}",
            code_span(&problem.message),
            code_span(&problem.hint)
        ));
    }
    lines.extend(comparison.warnings.iter().map(|warning| format!("- **Warning:** {}", code_span(warning))));
    lines.join("\n").trim_end().into()
}

/// Puts text into a Markdown code span, so that nothing in a spec can become a link, a picture or a mention.
fn code_span(text: &str) -> String {
    format!("`{}`", text.replace('`', "'").replace(char::is_control, " "))
}
