//! Writes the model card of a published engine.

use enginery_artifact::Report;
use enginery_base::engine_files::MANIFEST;
use enginery_spec::{Job, Origin, Publish, RuntimeKind};
use serde_json::{Value, json};

use crate::show;

const REPORT_HEADING: &str = "## Report";

pub fn model_card(job: &Job, destination: &Publish, report: &Report, license: &str) -> String {
    let runtime = report.placement.runtime;
    let mut front_matter = format!("license: {}\n", json!(license));
    if let Origin::Hub { repo, .. } = &job.origin {
        front_matter += &format!("base_model: {}\n", json!(repo));
    }
    front_matter += "tags: [enginery]\n";

    let mut usage = match &destination.path {
        Some(path) => format!("model: {{hub: {}, file: {path}/{MANIFEST}}}", destination.hub),
        None => format!("model: {{hub: {}}}", destination.hub),
    };
    match runtime.kind() {
        RuntimeKind::Embedded => {}
        RuntimeKind::Export => usage += &format!("\ntarget: {{runtime: {runtime}}}"),
    }
    let commit = report.commit.as_deref().unwrap_or("none");
    let source = format!("{}\ncommit {commit}\nlicence {license}", report.model);
    format!(
        "---\n{front_matter}---\n\n\
         # {name}\n\n\
         An engine for the runtime {runtime}, compiled and gated by Enginery. A spec takes it as it is:\n\n{usage}\n\
         ## Source\n\n{source}\n\
         ## Spec\n\n{spec}\n\
         {REPORT_HEADING}\n\n{report}",
        name = job.name,
        usage = code_block(&usage),
        source = code_block(&source),
        spec = code_block(&format!("{:#}", spec_json(job))),
        report = code_block(&show::report(report)),
    )
}

/// Whether a published card says the same as this one, apart from the report, which differs with every gate.
pub fn is_same_but_for_report(published: &[u8], card: &str) -> bool {
    let before_report = card.split(REPORT_HEADING).next().unwrap_or_default();
    published.starts_with(before_report.as_bytes())
}

fn spec_json(job: &Job) -> Value {
    let mut spec = json!(job.spec);
    remove_empty_values(&mut spec);
    if let Value::Object(keys) = &mut spec {
        // The file that this key names has been merged into the rest.
        keys.shift_remove("extends");
    }
    if job.spec.serve.is_none() {
        spec["serve"] = false.into();
    }
    spec
}

fn remove_empty_values(value: &mut Value) {
    if let Value::Object(keys) = value {
        keys.values_mut().for_each(remove_empty_values);
        keys.retain(|_, inner| ![Value::Null, json!([]), json!({})].contains(inner));
    }
}

/// Indents each line. Unlike a fenced block, an indented one cannot be ended by anything in the text.
fn code_block(text: &str) -> String {
    text.split(['\n', '\r']).map(|line| format!("    {line}\n")).collect()
}
