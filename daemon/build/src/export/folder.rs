//! The files of an export's folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::export::Export;
use enginery_artifact::{Contents, Recipe};
use enginery_base::engine_files::{self, is_file_name};
use enginery_base::error::{Error, Result};
use enginery_base::host;
use enginery_compiler::calibrate::{Notes, Work};
use enginery_compiler::export::{self, Source};
use enginery_gate::Observer;
use enginery_model::decoding::generation_keys;
use enginery_model::files::{CHAT_TEMPLATE, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use enginery_model::text::{StoredTemplates, Text};
use enginery_model::{Checkpoint, Weights, digest};
use enginery_plan::derived_text::rewrites_tokenizer;
use serde_json::{Value, json};

use crate::compile::{Compile, Staged};
use crate::opened::Opened;
use crate::worker::log;

type Digests = BTreeMap<String, String>;

fn parts<'a>(opened: &'a Opened) -> (&'a Export, &'a Checkpoint, &'a Text) {
    let all = opened.source.recipe.export.as_ref().zip(opened.checkpoint.as_ref()).zip(opened.text.as_ref());
    all.map(|((export, checkpoint), text)| (export, checkpoint, text)).expect("an export has a checkpoint")
}

fn put(
    folder: &Path,
    all: impl IntoIterator<Item = (&'static str, String)>,
    files: &mut Digests,
) -> Result<()> {
    for (name, text) in all {
        let path = folder.join(name);
        // It may be a link to another engine's file.
        let _ = fs::remove_file(&path);
        fs::write(&path, &text).map_err(Error::io(&path))?;
        files.insert(name.into(), digest::of_bytes(text.as_bytes()));
    }
    Ok(())
}

pub fn write(
    compile: &Compile,
    calibrated: Option<(&Work, &Notes)>,
    contents: &Contents,
    observer: &mut dyn Observer,
) -> Result<Staged> {
    let ((export, checkpoint, text), staging) = (parts(compile.opened), compile.state.stage()?);
    let (model, folder) = (checkpoint.description(), staging.folder.path());
    let source = Source { checkpoint, scheme: export.artifact.scheme, calibrated };
    let (workers, mut progress) = (export.launch.options.workers.unwrap_or(host::threads()), |done| {
        observer.progress(done, contents.bytes)
    });
    let mut files = export::write(
        &export.artifact.files(model, checkpoint.config()),
        &source,
        folder,
        workers,
        &mut progress,
    )?;
    put(
        folder,
        text_files(compile.opened, text)?.into_iter().chain(export.scripts(model, text)),
        &mut files,
    )?;
    let manifest = Manifest::write(folder, &compile.opened.source.recipe, files, Some(contents.clone()))?;
    Ok((staging, manifest))
}

/// In the forms that `transformers` reads without code from the checkpoint.
fn text_files(opened: &Opened, text: &Text) -> Result<Vec<(&'static str, String)>> {
    let own = &opened.companions;
    let (mut config, mut generation) = (own.object(TOKENIZER_CONFIG)?, generation_keys(own)?);
    let definition = if rewrites_tokenizer(own, text)? { None } else { own.text(TOKENIZER)? };
    if config.shift_remove("auto_map").is_some() || definition.is_none() {
        config
            .retain(|key, _| ["chat_template", "model_max_length", "add_bos_token"].contains(&key.as_str()));
        config.extend(text.tokenizer.named.iter().map(|(key, token)| (key.clone(), json!(token))));
        config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    }
    let templates = StoredTemplates::new(own, opened.template.as_deref())?;
    match &templates {
        StoredTemplates::Unchanged => {}
        StoredTemplates::File(source) => _ = config.insert("chat_template".into(), json!(source)),
        StoredTemplates::Listed(list) => _ = config.insert("chat_template".into(), list.clone()),
    }
    generation.insert("eos_token_id".into(), json!(text.ends.stored()));
    let all = [
        (TOKENIZER, Some(definition.unwrap_or_else(|| text.tokenizer.definition().to_string()))),
        (TOKENIZER_CONFIG, Some(format!("{:#}\n", Value::from(config)))),
        (GENERATION_CONFIG, Some(format!("{:#}\n", Value::from(generation)))),
        (SPECIAL_TOKENS, own.text(SPECIAL_TOKENS)?),
        (CHAT_TEMPLATE, templates.file()),
    ];
    Ok(all.into_iter().filter_map(|(name, text)| Some((name, text?))).collect())
}

/// Links all of an engine's files but those of its tool into `to`, or copies them where there are no links.
pub fn link(from: &Path, manifest: &Manifest, to: &Path) -> Result<Digests> {
    let output = manifest.recipe.export.as_ref().and_then(Export::output).map(|(name, _)| name);
    let mut files = manifest.files.clone();
    files.retain(|name, _| output.is_none_or(|output| !Path::new(name).starts_with(output)));
    for (old, new) in files.keys().map(|name| (from.join(name), to.join(name))) {
        let linked = fs::create_dir_all(new.with_file_name("")).and_then(|()| fs::hard_link(&old, &new));
        linked.or_else(|_| fs::copy(&old, &new).map(drop)).map_err(Error::io(&old))?;
    }
    Ok(files)
}

/// From an engine whose recipe differs only in its commands, if there is one.
pub fn from_kin(compile: &Compile, observer: &mut dyn Observer) -> Option<Manifest> {
    let ((export, checkpoint, text), state) = (parts(compile.opened), compile.state);
    let recipe = &compile.opened.source.recipe;
    let is_kin = |other: &Recipe| {
        let theirs = other
            .export
            .as_ref()
            .is_some_and(|own| (own.runtime, &own.artifact) == (export.runtime, &export.artifact));
        theirs && other.clone().exported(recipe.export.clone()) == *recipe
    };
    let mut all = state
        .engine_names()
        .into_iter()
        .filter_map(|name| Some((Manifest::read(&state.engine(&name)).ok()?, name)));
    let (kin, name) = all.find(|(manifest, name)| {
        is_kin(&manifest.recipe) && *name == manifest.engine && *name != recipe.id()
    })?;
    observer.step("compile");
    let staging = state.stage().ok()?;
    let folder = staging.folder.path();
    let mut files = link(&state.engine(&name), &kin, folder).ok()?;
    put(folder, export.scripts(checkpoint.description(), text), &mut files).ok()?;
    Manifest::write(folder, recipe, files, kin.contents).ok()?;
    let manifest = engine::verify(folder, None).ok()?;
    log(format!("the weights are those of the engine {name}"));
    engine::publish(folder, manifest, &recipe.id(), state).ok()
}

/// The digests of what a tool has written.
pub fn made_by(tool: &str, export: &Export, folder: &Path) -> Result<Digests> {
    let (output, needed) = export.output().expect("the tool has run");
    let wrong = |what: String| {
        Error::stall(format!("{tool} ended well, but {what}"), "see its output in the job's log")
    };
    if let Some(name) = needed.iter().find(|name| !folder.join(output).join(name).is_file()) {
        return Err(wrong(format!("wrote no {name}")));
    }
    let names =
        engine_files::names_within(folder).into_iter().filter(|name| Path::new(name).starts_with(output));
    let digests = names.map(|name| match is_file_name(&name) {
        true => Ok((name.clone(), digest::of_file(&folder.join(name))?)),
        false => Err(wrong(format!("wrote {name:?}, which no engine can hold"))),
    });
    digests.collect()
}
