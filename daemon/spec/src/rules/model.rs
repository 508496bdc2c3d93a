//! The rules for `model`, and for the other checkpoints that a spec names.

use enginery_base::engine_files::{is_engine_file_name, published_folder};

use super::violations::{HUB_ID_HINT, REMOVE_IT, REVISION_HINT, Violations};
use crate::keys::Spec;
use crate::keys::model::Model;
use crate::keys::source::CheckpointSource;
use crate::location::excerpt;
use crate::names::{is_hub_id, is_revision, is_weights_file};
use crate::origin::EnginePin;

pub fn check(spec: &Spec, violations: &mut Violations) {
    check_origin(&spec.model, violations);
    if let Some(revision) = &spec.model.revision
        && !is_revision(revision)
    {
        violations.add_invalid_value("model.revision", revision, REVISION_HINT);
    }
    check_file(spec, violations);

    for (key, source) in spec.model.adapters() {
        check_source(&key, source, violations);
    }
    if let Some(reference) = &spec.validate.reference {
        check_source("validate.reference", reference, violations);
    }
    if let Some(serve) = &spec.serve {
        for (key, source) in serve.sources() {
            check_source(&key, source, violations);
        }
    }
}

/// Checks that the model has exactly one origin, and no keys that belong to another.
fn check_origin(model: &Model, violations: &mut Violations) {
    match (&model.hub, &model.path, &model.engine) {
        (Some(id), None, None) if !is_hub_id(id) => violations.add_message(
            "model.hub",
            format!("`model`: `{}` is not the id of a model on the Hub", excerpt(id)),
            "write `owner/name`, not a URL; a folder goes in `model.path`, a revision in `model.revision`, and a pin in `model.engine`",
        ),
        (Some(_), None, None) => {
            if model.follow.is_some() && model.revision.as_deref().is_some_and(is_commit_id) {
                let predicate = "has no effect on a revision that is a commit";
                violations.add("model.follow", predicate, "remove it, or name a branch");
            }
        }
        (None, Some(_), None) => refuse_hub_keys(model, "a folder", violations),
        (None, None, Some(pin)) if pin.parse::<EnginePin>().is_err() => {
            violations.add_wrong_form("model.engine", "`ID@DIGEST`", pin, "`enginery pin JOB` prints the line");
        }
        (None, None, Some(_)) => refuse_hub_keys(model, "a pinned engine", violations),
        _ => violations.add(
            "model",
            "needs either `hub` or `path` or `engine`, and only one of them",
            "for example: `model: owner/name`",
        ),
    }
}

fn is_commit_id(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Refuses the keys that only apply to a model on the Hub. `origin` says what the model is instead.
fn refuse_hub_keys(model: &Model, origin: &str, violations: &mut Violations) {
    let predicate = format!("has no effect on {origin}");
    if model.revision.is_some() {
        violations.add("model.revision", &predicate, REMOVE_IT);
    }
    if model.follow.is_some() {
        violations.add("model.follow", &predicate, REMOVE_IT);
    }
}

/// Checks `model.file`, and refuses the keys that would change weights which are served as they are.
fn check_file(spec: &Spec, violations: &mut Violations) {
    let model = &spec.model;
    let Some(file) = model.named_file() else { return };
    let is_published_manifest =
        model.hub.is_some() && is_engine_file_name(file) && published_folder(file).is_some();
    if !is_weights_file(file) && !is_published_manifest {
        let hint =
            "name a .gguf or an .npz among the model's files, or the manifest.json of an engine on the Hub";
        violations.add_invalid_value("model.file", file, hint);
        return;
    }

    let is_pinned = model.engine.is_some();
    let predicate =
        if is_pinned { "has no effect on a pinned engine" } else { "has no effect on a ready GGUF" };
    let mut refuse =
        |key: &str| violations.add(key, predicate, "remove it, or name the checkpoint as the model");
    if is_pinned {
        refuse("model.file");
    }
    if !model.is_ready_gguf() {
        return;
    }
    if !model.overrides.is_empty() {
        refuse("model.overrides");
    }
    if !model.lora.is_empty() {
        refuse("model.lora");
    }
    if model.prompt_tuning.is_some() {
        refuse("model.prompt_tuning");
    }
    if spec.quantization.weights.is_some() {
        refuse("quantization.weights");
    }
    if spec.quantization.method.is_some() {
        refuse("quantization.method");
    }
    for key in spec.quantization.detail_keys() {
        refuse(&format!("quantization.{key}"));
    }
}

fn check_source(key: &str, source: &CheckpointSource, violations: &mut Violations) {
    match (&source.hub, &source.path, &source.revision) {
        (Some(id), None, _) if !is_hub_id(id) => {
            let message = format!("`{key}`: `{}` is not the id of a repository on the Hub", excerpt(id));
            violations.add_message(key, message, HUB_ID_HINT);
        }
        (Some(_), None, Some(revision)) if !is_revision(revision) => {
            let message = format!("`{key}`: the revision cannot be `{}`", excerpt(revision));
            violations.add_message(key, message, REVISION_HINT);
        }
        (None, Some(_), Some(_)) => {
            violations.add_message(key, format!("`{key}`: `revision` has no effect on a folder"), REMOVE_IT);
        }
        (Some(_), None, _) | (None, Some(_), None) => {}
        _ => violations.add(
            key,
            "needs either `hub` or `path`, and only one of them",
            "for example: `{path: ./adapter}`",
        ),
    }
}
