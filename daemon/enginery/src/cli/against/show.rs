//! A comparison as people read it, on a terminal or in a pull request.

use bytesize::ByteSize;
use enginery_base::terminal::table;
use serde_json::Value;

use super::{Action, Change, Comparison, Entry};

impl Entry {
    fn action(&self) -> String {
        let action = format!("{:?}", self.action).to_lowercase();
        if self.ok || self.action == Action::Fail { action } else { format!("{action} (would fail)") }
    }

    fn size(&self) -> String {
        let size = |plan: &enginery_plan::Plan| {
            format!("{}, {} to serve", ByteSize(plan.contents.bytes), ByteSize(plan.memory.serve_bytes))
        };
        self.plan.as_ref().map(size).unwrap_or_default()
    }

    fn changes(&self) -> impl Iterator<Item = String> {
        let shown = |value: &Option<Value>| match value {
            None => "unset".into(),
            Some(Value::String(text)) => format!("{text:.100}"),
            Some(value) => format!("{:.100}", value.to_string()),
        };
        self.changes
            .iter()
            .map(move |Change { key, from, to }| format!("{key}: {} → {}", shown(from), shown(to)))
    }
}

impl Comparison {
    fn changed(&self) -> impl Iterator<Item = &Entry> {
        self.jobs.iter().filter(|job| job.action != Action::Unchanged)
    }
}

pub fn text(found: &Comparison) -> String {
    let mut rows = vec![["JOB", "ACTION", "ENGINE", "CHANGES"].map(String::from)];
    for job in &found.jobs {
        let mut changes = job.changes();
        rows.push([job.name.clone(), job.action(), job.size(), changes.next().unwrap_or_default()]);
        rows.extend(changes.map(|change| [String::new(), String::new(), String::new(), change]));
    }
    let warnings: String = found.warnings.iter().map(|warning| format!("\nwarning: {warning}")).collect();
    format!(
        "{}\n{} of {} jobs would change from {}{warnings}",
        table(&rows),
        found.changed().count(),
        found.jobs.len(),
        found.against
    )
}

pub fn markdown(found: &Comparison) -> String {
    let (changed, all) = (found.changed().count(), found.jobs.len());
    let mut lines = vec![
        format!("### Enginery: {changed} of {all} jobs would change from {}", code(&found.against)),
        String::new(),
    ];
    if changed > 0 {
        lines.extend(["| job | action | engine | changes |".into(), "|---|---|---|---|".into()]);
        lines.extend(found.changed().map(|job| {
            let changes: Vec<String> =
                job.changes().map(|change| code(&change).replace('|', "\\|")).collect();
            format!("| {} | {} | {} | {} |", code(&job.name), job.action(), job.size(), changes.join("<br>"))
        }));
        lines.push(String::new());
    }
    for problem in found.jobs.iter().flat_map(|job| &job.problems).chain(&found.problems) {
        lines.push(format!("- **Error:** {}<br>Hint: {}", code(&problem.message), code(&problem.hint)));
    }
    lines.extend(found.warnings.iter().map(|warning| format!("- **Warning:** {}", code(warning))));
    lines.join("\n").trim_end().into()
}

/// A spec's text stays text: no link, picture or mention.
fn code(text: &str) -> String {
    format!("`{}`", text.replace('`', "'").replace(char::is_control, " "))
}
