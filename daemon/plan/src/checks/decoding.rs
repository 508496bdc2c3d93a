//! Refuses a checkpoint whose generation settings would not take effect, unless the spec says to go without them.

use enginery_artifact::EngineKind;
use enginery_base::error::Result;
use enginery_model::decoding::{Decoding, UnappliedKey, generation_keys};
use enginery_model::{Files, Problem};
use enginery_spec::Job;

const SPEC_KEY: &str = "model.ignore_generation_keys";

pub fn check_generation_settings(job: &Job, files: &Files, kind: EngineKind) -> Result<Vec<Problem>> {
    // A draft's job has no `model` in its spec, and its generation settings play no part.
    let is_draft = job.spec.model == Default::default();
    if job.spec.serve.is_none() || is_draft {
        return Ok(Vec::new());
    }
    let ignored_keys = &job.spec.model.ignore_generation_keys;
    let unapplied = unapplied_settings(Decoding::read(&generation_keys(files)?.into()), kind);
    let unapplied_keys: Vec<&str> = unapplied.iter().map(|setting| setting.key).collect();
    let mut problems = Vec::new();
    for UnappliedKey { key, cause } in &unapplied {
        if !ignored_keys.iter().any(|ignored| ignored == key) {
            problems.push(job.location_of("model").problem(
                format!("the checkpoint's generation setting `{key}` {cause}"),
                format!("to serve the model without it, set `{SPEC_KEY}: [{}]`", unapplied_keys.join(", ")),
            ));
        }
    }
    for ignored in ignored_keys {
        if !unapplied_keys.contains(&ignored.as_str()) {
            problems.push(job.location_of(SPEC_KEY).problem(
                format!("`{SPEC_KEY}`: `{ignored:.100}` is not a setting that would be refused"),
                "remove it. `serve.defaults` changes the settings that a request can have",
            ));
        }
    }
    Ok(problems)
}

fn unapplied_settings(decoding: Decoding, kind: EngineKind) -> Vec<UnappliedKey> {
    let mut unapplied = decoding.unapplied;
    match kind {
        EngineKind::Embedded => {}
        // A vendor's server generates by itself, and reads none of the settings that Enginery would apply from the
        // model's files.
        EngineKind::Export(export) => {
            let cause = format!("is not applied by {}", export.runtime);
            unapplied.extend(decoding.applied.iter().map(|key| UnappliedKey { key, cause: cause.clone() }));
        }
    }
    unapplied
}
