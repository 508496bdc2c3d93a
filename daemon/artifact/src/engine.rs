//! An engine's folder: complete in itself, and never changed once it has its name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use enginery_base::engine_files::{MANIFEST, REPORT, is_file_name, names_within};
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::{State, sync};
use enginery_compiler::export::Writer;
use enginery_model::files::{
    CHAT_TEMPLATE, COMPANIONS, FOLDED_TEMPLATES, GGUF, MAX_COMPANION_BYTES, TOKENIZER_CONFIG,
    TOKENIZER_MODELS, is_used, is_weights, read_limited, read_text,
};
use enginery_model::text::StoredTemplates;
use enginery_model::{Files, digest};
use enginery_spec::{EnginePin, Runtime};
use serde::{Deserialize, Serialize};

use crate::contents::Contents;
use crate::export::commands::{BUILD_SCRIPT, LAUNCH_SCRIPT};
use crate::recipe::Recipe;

const FORMAT: u32 = 1;
/// A version that knows no exports must not take one for an engine of its own.
const EXPORT_FORMAT: u32 = 2;
pub const MAX_MANIFEST_BYTES: u64 = 8 << 20;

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

fn format_of(recipe: &Recipe) -> u32 {
    if recipe.export.is_some() { EXPORT_FORMAT } else { FORMAT }
}

/// Every name that a file of an engine for the embedded runtime can have.
pub fn file_names() -> impl Iterator<Item = &'static str> {
    [GGUF].into_iter().chain(COMPANIONS).chain([MANIFEST])
}

/// As against a checkpoint, which may have a manifest of another tool.
pub fn is_engine(files: &Files) -> bool {
    let has_others = files.0.keys().any(|name| is_weights(name) && name != GGUF);
    files.0.get(MANIFEST).is_some_and(|path| !has_others || Manifest::read(&path.with_file_name("")).is_ok())
}

/// What names exactly the engine in this folder.
pub fn pin(folder: &Path) -> Result<(EnginePin, Manifest)> {
    let manifest = Manifest::read(folder)?;
    Ok((
        EnginePin { id: manifest.engine.clone(), digest: digest::of_file(&folder.join(MANIFEST))? },
        manifest,
    ))
}

/// Its name in the state folder: its id, unless other bytes have that.
pub fn name_for(own: &EnginePin, state: &State) -> String {
    let is_taken = pin(&state.engine(&own.id)).is_ok_and(|(there, _)| there != *own);
    let other = format!("{}-{:.8}", own.id, own.digest);
    if is_taken || state.engine(&other).exists() { other } else { own.id.clone() }
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            let hint = "name a folder that `enginery build` wrote; for a job, run `enginery rebuild`";
            Error::stall(format!("{} is not an engine: {cause}", folder.display()), hint)
        };
        let text = read_text(&folder.join(MANIFEST), MANIFEST, MAX_MANIFEST_BYTES)
            .map_err(|cause| unreadable(&cause))?;
        let is_newer = |all: serde_json::Value| {
            all["recipe"].is_object() && all["format"].as_u64() > Some(EXPORT_FORMAT.into())
        };
        Self::parse(&text).map_err(|cause| match text.parse().is_ok_and(is_newer) {
            true => Error::new(
                Class::Denied,
                format!("{} was written by a newer Enginery", folder.display()),
                "upgrade Enginery",
            ),
            false => unreadable(&cause),
        })
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let manifest: Self = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
        // They become paths.
        let is_known = |name: &String| match manifest.recipe.export {
            Some(_) => is_file_name(name) && name != REPORT,
            None => file_names().any(|known| known == name),
        };
        if !digest::is_hex(&manifest.engine, &[16])
            || !manifest.files.keys().all(|name| name != MANIFEST && is_known(name))
        {
            return Err(format!("{MANIFEST} has a name that no engine has"));
        }
        let is_sound = manifest.recipe.export.as_ref().is_none_or(|export| {
            export.is_sound() && manifest.contents.is_some() && manifest.engine == manifest.recipe.id()
        });
        if manifest.format != format_of(&manifest.recipe) || !is_sound {
            return Err(format!("{MANIFEST} has settings that no engine has"));
        }
        Ok(manifest)
    }

    /// `files` are the digests of all else in the folder.
    pub fn write(
        folder: &Path,
        recipe: &Recipe,
        files: BTreeMap<String, String>,
        contents: Option<Contents>,
    ) -> Result<Self> {
        let manifest =
            Self { format: format_of(recipe), engine: recipe.id(), recipe: recipe.clone(), files, contents };
        let path = folder.join(MANIFEST);
        fs::write(&path, format!("{:#}\n", serde_json::json!(manifest))).map_err(Error::io(&path))?;
        Ok(manifest)
    }

    /// The ggml type of most weights.
    pub fn weights_type(&self) -> String {
        let of_recipe =
            || self.recipe.precision.map(|precision| precision.weights.to_string()).unwrap_or_default();
        self.contents.as_ref().map_or_else(of_recipe, |contents| contents.precision.weights.clone())
    }

    /// Of the weights' file, or of all the files of an export.
    pub fn sha256(&self) -> String {
        match self.recipe.export {
            Some(_) => digest::of_value(&self.files),
            None => self.files.get(GGUF).cloned().unwrap_or_default(),
        }
    }

    /// An export in the layout of `transformers` is a checkpoint to every other runtime.
    pub fn is_checkpoint_for(&self, runtime: Runtime) -> bool {
        let export = self.recipe.export.as_ref();
        export.is_some_and(|own| {
            own.runtime != runtime && matches!(own.artifact.writer, Writer::HuggingFace(_))
        })
    }

    /// Its own files, and those in the folder that a runtime would read beside them.
    fn names_to_check(&self, folder: &Path) -> BTreeSet<String> {
        let Some(export) = &self.recipe.export else {
            let names = file_names().filter(|name| *name != MANIFEST).chain(FOLDED_TEMPLATES);
            return names.map(String::from).collect();
        };
        // Without a tool's files in the manifest, the user may have run the tool here.
        let output = export.output().filter(|_| export.tool.is_some()).map(|(name, _)| name);
        let is_read =
            |name: &String| is_used(name) || output.is_some_and(|output| Path::new(name).starts_with(output));
        names_within(folder).into_iter().filter(is_read).chain(self.files.keys().cloned()).collect()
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
    for name in &manifest.names_to_check(folder) {
        let path = folder.join(name);
        let found = path.is_file().then(|| digest::of_file(&path)).transpose()?;
        if found.as_ref() != manifest.files.get(name) {
            return damaged(format!("{name} is not as {MANIFEST} describes it"));
        }
    }
    if gated.is_some_and(|gated| gated != manifest.sha256()) {
        let what = if manifest.recipe.export.is_some() { MANIFEST } else { GGUF };
        return damaged(format!("{what} is not the file that was gated"));
    }
    Ok(manifest)
}

/// Blocking. Makes a damaged engine none, so that its job builds it again. True if it was damaged.
pub fn disown_if_damaged(folder: &Path) -> bool {
    // A file that only cannot be read now is no damage.
    let is_damaged = fs::read(folder.join(MANIFEST)).is_ok()
        && verify(folder, None).is_err_and(|error| error.class == Class::Stall);
    is_damaged && fs::rename(folder.join(MANIFEST), folder.join("manifest.damaged")).is_ok()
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
    let templates = StoredTemplates::new(source, template)?;
    for name in COMPANIONS {
        let bytes = match (name, &templates, source.0.get(name)) {
            (CHAT_TEMPLATE, ..) => templates.file().map(String::into_bytes),
            (TOKENIZER_CONFIG, StoredTemplates::Listed(list), _) => {
                let mut config = source.object(name)?;
                config.insert("chat_template".into(), list.clone());
                Some(format!("{:#}\n", serde_json::Value::Object(config)).into_bytes())
            }
            (.., Some(path)) if TOKENIZER_MODELS.contains(&name) => {
                Some(read_limited(path, name, MAX_COMPANION_BYTES)?)
            }
            _ => source.text(name)?.map(String::into_bytes),
        };
        if let Some(bytes) = bytes {
            write(name, &bytes)?;
            files.insert(name.into(), digest::of_bytes(&bytes));
        }
    }
    Manifest::write(folder, recipe, files, Some(contents.clone()))
}

/// Blocking. A crash leaves the whole engine or none. Returns the manifest of the engine that has the name.
pub fn publish(staged: &Path, manifest: Manifest, name: &str, state: &State) -> Result<Manifest> {
    for entry in walkdir::WalkDir::new(staged).contents_first(true).into_iter().flatten() {
        let path = entry.path();
        if path == staged || [BUILD_SCRIPT, LAUNCH_SCRIPT].iter().any(|name| path == staged.join(name)) {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).map_err(Error::io(path))?;
        }
        sync(path)?;
    }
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
