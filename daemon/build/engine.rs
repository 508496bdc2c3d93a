//! An engine's folder: complete in itself, and never changed once it has its name.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use enginery_model::files::{
    CHAT_TEMPLATE, COMPANIONS, GGUF, MAX_COMPANION_BYTES, TOKENIZER_MODELS, is_weights, read_limited,
    read_text,
};
use enginery_model::{Files, digest};
use serde::{Deserialize, Serialize};

use super::contents::Contents;
use super::recipe::Recipe;
use crate::error::{Error, Result};
use crate::spec::EnginePin;
use crate::state::State;

pub const MANIFEST: &str = "manifest.json";
/// Beside an engine, and no part of it.
pub const REPORT: &str = "report.json";
const FORMAT: u32 = 1;
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub engine: String,
    pub recipe: Recipe,
    /// The SHA-256 of every other file.
    pub files: BTreeMap<String, String>,
    /// For a plan where there is no checkpoint. An engine without it has all that in its config.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contents: Option<Contents>,
}

/// Every name that an engine's file can have.
pub fn file_names() -> impl Iterator<Item = &'static str> {
    [GGUF].into_iter().chain(COMPANIONS).chain([MANIFEST])
}

/// As against a checkpoint, which may have a manifest of another tool.
pub fn is_engine(files: &Files) -> bool {
    files.0.contains_key(MANIFEST) && !files.0.keys().any(|name| is_weights(name) && name != GGUF)
}

/// What names exactly the engine in this folder.
pub fn pin(folder: &Path) -> Result<(EnginePin, Manifest)> {
    let manifest = Manifest::read(folder)?;
    Ok((
        EnginePin { id: manifest.engine.clone(), digest: digest::of_file(&folder.join(MANIFEST))? },
        manifest,
    ))
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            let hint = "name a folder that `enginery build` wrote; for a job, run `enginery rebuild`";
            Error::stall(format!("{} is not an engine: {cause}", folder.display()), hint)
        };
        let text = read_text(&folder.join(MANIFEST), MANIFEST, MAX_MANIFEST_BYTES)
            .map_err(|cause| unreadable(&cause))?;
        let manifest: Self = serde_json::from_str(&text).map_err(|cause| unreadable(&cause))?;
        if manifest.format != FORMAT {
            return Err(Error::stall(
                format!("{} was written by a newer Enginery", folder.display()),
                "upgrade Enginery",
            ));
        }
        // They become paths.
        let is_known = |name: &String| name != MANIFEST && file_names().any(|known| known == name);
        if !digest::is_hex(&manifest.engine, &[16]) || !manifest.files.keys().all(is_known) {
            return Err(unreadable(&format!("{MANIFEST} has a name that no engine has")));
        }
        Ok(manifest)
    }

    /// The ggml type of most weights.
    pub fn weights_type(&self) -> String {
        let of_recipe =
            || self.recipe.precision.map(|precision| precision.weights.to_string()).unwrap_or_default();
        self.contents.as_ref().map_or_else(of_recipe, |contents| contents.precision.weights.clone())
    }

    pub fn sha256(&self) -> String {
        self.files.get(GGUF).cloned().unwrap_or_default()
    }
}

/// Blocking. Are the files those of the manifest, and the weights those that were gated?
pub fn verify(folder: &Path, gated: Option<&str>) -> Result<Manifest> {
    let manifest = Manifest::read(folder)?;
    let damaged = |what: String| {
        let hint = "build it again: `enginery rebuild` for a job, `enginery build` for a folder";
        Err(Error::stall(format!("the engine in {} is damaged: {what}", folder.display()), hint))
    };
    // An added template would change replies as much as an altered one.
    for name in file_names().filter(|name| *name != MANIFEST) {
        let path = folder.join(name);
        let found = path.is_file().then(|| digest::of_file(&path)).transpose()?;
        if found.as_ref() != manifest.files.get(name) {
            return damaged(format!("{name} is not as {MANIFEST} describes it"));
        }
    }
    if gated.is_some_and(|gated| gated != manifest.sha256()) {
        return damaged(format!("{GGUF} is not the file that was gated"));
    }
    Ok(manifest)
}

/// Blocking. Adds the small files and the manifest to a folder that holds the weights.
pub fn complete(
    folder: &Path,
    recipe: &Recipe,
    contents: &Contents,
    sha256: String,
    source: &Files,
    template: Option<&str>,
) -> Result<Manifest> {
    let mut files = BTreeMap::from([(GGUF.to_owned(), sha256)]);
    let write =
        |name: &str, bytes: &[u8]| fs::write(folder.join(name), bytes).map_err(Error::io(&folder.join(name)));
    for name in COMPANIONS {
        let bytes = match (template.filter(|_| name == CHAT_TEMPLATE), source.0.get(name)) {
            (Some(template), _) => Some(template.into()),
            (None, Some(path)) if TOKENIZER_MODELS.contains(&name) => {
                Some(read_limited(path, name, MAX_COMPANION_BYTES)?)
            }
            (None, _) => source.text(name)?.map(String::into_bytes),
        };
        if let Some(bytes) = bytes {
            write(name, &bytes)?;
            files.insert(name.into(), digest::of_bytes(&bytes));
        }
    }
    let manifest = Manifest {
        format: FORMAT,
        engine: recipe.id(),
        recipe: recipe.clone(),
        files,
        contents: Some(contents.clone()),
    };
    write(MANIFEST, format!("{:#}\n", serde_json::json!(manifest)).as_bytes())?;
    Ok(manifest)
}

/// Blocking. A crash leaves the whole engine or none. Returns the manifest of the engine that has the name.
pub fn publish(staged: &Path, manifest: Manifest, name: &str, state: &State) -> Result<Manifest> {
    let sync = |path: &Path| File::open(path).and_then(|file| file.sync_all()).map_err(Error::io(path));
    Files::in_folder(staged)?.0.values().try_for_each(|path| sync(path))?;
    fs::set_permissions(staged, fs::Permissions::from_mode(0o755)).map_err(Error::io(staged))?;
    sync(staged)?;
    fs::create_dir_all(state.engines()).map_err(Error::io(&state.engines()))?;
    let target = state.engine(name);
    if fs::rename(staged, &target).is_err() {
        // Another build was quicker, or a damaged engine is in the way.
        if let Ok(theirs) = verify(&target, None) {
            return Ok(theirs);
        }
        // It is moved, not written over: a replica may still have its files open.
        let aside = state.stage()?;
        fs::rename(&target, aside.folder.path().join("damaged")).map_err(Error::io(&target))?;
        fs::rename(staged, &target).map_err(Error::io(&target))?;
    }
    sync(&state.engines())?;
    Ok(manifest)
}
