//! Finds out whether a checkpoint is an embedding model or a reranker. For a decoder, only the files of
//! `sentence-transformers` tell.

use crate::embedding::Modules;
use crate::family::Family;
use crate::files::{DENSE_FOLDERS, MODULES};
use crate::{Description, Embedding, Files, Problem, Result};

/// The families of decoders that are compiled as embedding models.
const DECODER_EMBEDDERS: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
/// llama.cpp has a tensor for a decoder's score only in this family's architecture.
const DECODER_RERANKERS: [&str; 1] = ["qwen3"];

/// Returns [`Description::embedding`] with all of its settings.
pub fn load_settings(model: &Description, files: &Files) -> Result<Option<Embedding>> {
    let embedding = match &model.embedding {
        Some(from_config) if from_config.reranker.is_some() => {
            from_config.clone().load_cross_encoder(model, files)?
        }
        // Without its modules, EmbeddingGemma would give other vectors, and any other such model is meant to generate.
        Some(_) if model.gguf.name == "gemma-embedding" && !files.has(MODULES) => {
            let message = format!(
                "`use_bidirectional_attention` is supported only for an embedding model, and there is no {MODULES}"
            );
            return Err(Problem::new(message, "add the files that sentence-transformers saves").into());
        }
        Some(_) => Embedding::load(model, files)?,
        None => return load_decoder_settings(model, files),
    };
    Ok(Some(embedding))
}

fn load_decoder_settings(model: &Description, files: &Files) -> Result<Option<Embedding>> {
    let modules = Modules::read(files)?;
    let family = model.family;
    if modules.has("Pooling") {
        if !DECODER_EMBEDDERS.contains(&family) {
            let message = format!(
                "{MODULES}: this is an embedding model, but a {family} model is compiled only to generate text"
            );
            return Err(Problem::new(message, "name a ready GGUF of it in `model.file`").into());
        }
        return Ok(Some(Embedding { is_causal: true, ..Embedding::load(model, files)? }));
    }
    if modules.has("LogitScore") {
        if !DECODER_RERANKERS.contains(&family) {
            let message = format!(
                "{MODULES}: this is a reranker, but a {family} model is compiled only to generate text"
            );
            return Err(Problem::new(message, "docs/models.md lists the rerankers that are served").into());
        }
        return Ok(Some(Embedding::load_logit_score(model, files)?));
    }
    Ok(None)
}

/// Gives the family the tensor names of this kind of model.
pub fn with_stored_names(family: Family, model: &Description) -> Family {
    let Some(embedding) = &model.embedding else { return family };
    let canonical_name = if embedding.reranker.is_some() {
        family.reranker_name.unwrap_or(family.canonical_name)
    } else if embedding.is_causal || model.gguf.name == "gemma-embedding" {
        headless_decoder_name
    } else {
        family.canonical_name
    };
    Family { canonical_name, ..family }
}

/// A decoder that was saved without its head lacks the prefix `model.`. One that has its head does not use it.
fn headless_decoder_name(name: &str) -> Option<String> {
    let (module, _) = name.split_once('.').unwrap_or((name, ""));
    match module {
        "lm_head" => None,
        _ if module == "model" || DENSE_FOLDERS.contains(&module) => Some(name.into()),
        _ => Some(format!("model.{name}")),
    }
}
