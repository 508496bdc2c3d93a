//! Refuses a checkpoint whose generation settings would not take effect, unless the spec says to go without them.

use enginery_artifact::export::Export;
use enginery_base::error::Result;
use enginery_model::Problem;
use enginery_model::decoding::{Decoding, Unapplied, generation_keys};
use enginery_spec::Job;

use crate::input::Input;

const SPEC_KEY: &str = "model.ignore_generation_keys";

pub fn misfits(job: &Job, input: &Input, export: Option<&Export>) -> Result<Vec<Problem>> {
    // A draft's job has no `model` in its spec, and its generation settings play no part.
    let is_draft = job.spec.model == Default::default();
    if job.spec.serve.is_none() || is_draft {
        return Ok(Vec::new());
    }
    let files = match input {
        Input::Sources(sources) => &sources.model.parts.files,
        Input::Prebuilt(prebuilt) => &prebuilt.files,
    };
    let ignored = &job.spec.model.ignore_generation_keys;
    let unapplied = unapplied(Decoding::read(&generation_keys(files)?.into()), export);
    let keys: Vec<&str> = unapplied.iter().map(|setting| setting.key).collect();
    let mut problems = Vec::new();
    for Unapplied { key, cause } in &unapplied {
        if !ignored.iter().any(|name| name == key) {
            problems.push(job.place_of("model").problem(
                format!("the checkpoint's generation setting `{key}` {cause}"),
                format!("to serve the model without it, set `{SPEC_KEY}: [{}]`", keys.join(", ")),
            ));
        }
    }
    for name in ignored.iter().filter(|name| !keys.contains(&name.as_str())) {
        problems.push(job.place_of(SPEC_KEY).problem(
            format!("`{SPEC_KEY}`: `{name:.100}` is not a setting that would be refused"),
            "remove it. `serve.defaults` changes the settings that a request can have",
        ));
    }
    Ok(problems)
}

fn unapplied(decoding: Decoding, export: Option<&Export>) -> Vec<Unapplied> {
    let mut unapplied = decoding.unapplied;
    if let Some(export) = export {
        // A vendor's server generates by itself, and reads none of these from the model's files.
        let cause = format!("is not applied by {}", export.runtime);
        unapplied.extend(decoding.applied.iter().map(|key| Unapplied { key, cause: cause.clone() }));
    }
    unapplied
}
