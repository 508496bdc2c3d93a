//! Implements `extends`, which merges a spec over the base spec in another file.

use std::path::{Path, PathBuf};

use enginery_model::Problem;

use crate::inputs::SpecInputs;
use crate::location::{LineProblem, excerpt};
use crate::quantization::DETAIL_KEYS;
use crate::text_file::MAX_SPEC_BYTES;
use crate::yaml::{self, MapEntry, NodeKind, YamlNode};
use crate::{check, short_forms};

const MAX_BASES: usize = 8;
/// The keys that always hold a local path.
const PATH_KEYS: [&str; 7] = [
    "serve.draft.path",
    "model.path",
    "model.chat_template",
    "model.prompt_tuning.path",
    "validate.file",
    "validate.eval.file",
    "validate.reference.path",
];
/// The mappings, other than `model`, that name one folder or repository.
const SOURCE_KEYS: [&str; 3] = ["model.prompt_tuning", "validate.reference", "serve.draft"];
const ADAPTERS: &str = "serve.adapters";
const OVERRIDES: &str = "model.overrides";
const CALIBRATION: &str = "quantization.calibration";
/// Like [`SOURCE_KEYS`], these mappings are values rather than sections, so null removes them.
const REMOVABLE_KEYS: [&str; 5] = [OVERRIDES, ADAPTERS, "quantization.activations", CALIBRATION, "publish"];
/// The keys that say where a checkpoint comes from. A mapping can have only one of them.
const ORIGIN_KEYS: [&str; 3] = ["hub", "path", "engine"];

/// Merges a spec over its chain of bases. Everything that comes from a base gets the line of the `extends` key.
pub fn merge_bases(spec: YamlNode, inputs: &mut SpecInputs) -> Result<YamlNode, Vec<LineProblem>> {
    let mut chain = BaseChain { inputs, visited: Vec::new() };
    chain.inherit(spec, Path::new(""))
}

/// Follows `extends` from one file to the next.
struct BaseChain<'a, 'b> {
    inputs: &'a mut SpecInputs<'b>,
    visited: Vec<PathBuf>,
}

impl BaseChain<'_, '_> {
    /// Merges `spec` over its bases. `folder` holds the file of `spec`, and is relative to the first spec's folder.
    fn inherit(&mut self, mut spec: YamlNode, folder: &Path) -> Result<YamlNode, Vec<LineProblem>> {
        let Some(extends) = spec.entry("extends") else { return Ok(spec) };
        // The schema check reports a value that is not text.
        let Some(written_path) = extends.value.as_text() else { return Ok(spec) };
        let line = extends.line;
        let base_name = excerpt(written_path);
        let base_file = join_path(folder, written_path);

        let document = self.read_base(&base_file).map_err(|Problem { message, hint }| {
            vec![LineProblem::new(line, format!("`extends`: {base_name}: {message}"), hint)]
        })?;
        let mut base = match document {
            Ok(base) => self.prepare_base(base, &base_file),
            Err(syntax_error) => Err(vec![syntax_error]),
        }
        .map_err(|problems| report_at_extends(problems, &base_name, line))?;
        base.set_all_lines(line);

        expand_short_forms(&mut spec);
        drop_replaced_model(&mut base, &spec);
        drop_replaced_values(&mut base, &spec);
        apply_removals(&mut base, &mut spec);
        Ok(merge(base, spec))
    }

    /// Reads the one document of a base's file. The outer error is about the file, and the inner one about its syntax.
    fn read_base(&mut self, base_file: &str) -> Result<Result<YamlNode, LineProblem>, Problem> {
        let path = self.inputs.resolve_file(base_file)?;
        let path = path.canonicalize().unwrap_or(path);
        if self.visited.contains(&path) || self.visited.len() >= MAX_BASES {
            let message = format!("the bases form a circle, or are more than the limit of {MAX_BASES}");
            return Err(Problem::new(message, "remove one `extends`"));
        }
        self.visited.push(path);

        let text = self.inputs.read_text(base_file, MAX_SPEC_BYTES)?;
        let mut documents = yaml::parse_documents(&text);
        if documents.len() != 1 {
            return Err(Problem::new("a base must hold exactly one spec", "give it a file of its own"));
        }
        Ok(documents.remove(0))
    }

    /// Merges a base over its own bases, and checks the result.
    fn prepare_base(&mut self, mut base: YamlNode, base_file: &str) -> Result<YamlNode, Vec<LineProblem>> {
        let base_folder = Path::new(base_file).with_file_name("");
        expand_short_forms(&mut base);
        rebase_paths(&mut base, &base_folder);
        let base = self.inherit(base, &base_folder)?;
        check::check_base(&base)?;
        Ok(base)
    }
}

/// Moves problems in a base to the line of `extends`. Their messages keep the base's name and line.
fn report_at_extends(problems: Vec<LineProblem>, base_name: &str, extends_line: usize) -> Vec<LineProblem> {
    let mut moved = Vec::new();
    for LineProblem { line, problem } in problems {
        let message = format!("`extends`: {base_name}:{line}: {}", problem.message);
        moved.push(LineProblem::new(extends_line, message, problem.hint));
    }
    moved
}

fn join_path(folder: &Path, path: &str) -> String {
    if path.starts_with("~/") { path.into() } else { folder.join(path).to_string_lossy().into() }
}

/// Makes the paths in a base, which are relative to the base's folder, relative to the first spec's folder.
fn rebase_paths(base: &mut YamlNode, base_folder: &Path) {
    let rebase = |parent: &mut YamlNode, key: &str| {
        if let Some(YamlNode { kind: NodeKind::Scalar { text, .. }, .. }) = parent.get_mut(key) {
            *text = join_path(base_folder, text);
        }
    };
    // With `hub`, the calibration file lies within the dataset.
    if base.get("quantization.calibration.hub").is_none() {
        rebase(base, "quantization.calibration.file");
    }
    for key in PATH_KEYS {
        rebase(base, key);
    }
    if let Some(YamlNode { kind: NodeKind::List(adapters), .. }) = base.get_mut("model.lora") {
        for adapter in adapters {
            rebase(adapter, "path");
        }
    }
    if let Some(adapters) = base.entries_mut(ADAPTERS) {
        for adapter in adapters {
            rebase(&mut adapter.value, "path");
        }
    }
}

/// Turns short forms into mappings, so that they merge key by key.
fn expand_short_forms(spec: &mut YamlNode) {
    let NodeKind::Map(sections) = &mut spec.kind else { return };
    for section in sections {
        if let Some(text) = section.value.as_text()
            && let Some(key) = short_forms::implied_key(&section.key, text)
        {
            let entry = MapEntry { key: key.into(), line: section.line, value: section.value.clone() };
            section.value.kind = NodeKind::Map(vec![entry]);
        }
    }
}

/// Returns the one of [`ORIGIN_KEYS`] that the spec's `model` has, and its value.
fn model_origin(spec: &YamlNode) -> Option<(&'static str, &str)> {
    let model = spec.get("model")?;
    ORIGIN_KEYS.into_iter().find_map(|key| Some((key, model.get(key)?.as_text()?)))
}

fn has_origin(source: &YamlNode) -> bool {
    ORIGIN_KEYS.iter().any(|key| source.entry(key).is_some())
}

/// If the spec names a model, drops the base's keys that only make sense for the base's model, such as its revision.
fn drop_replaced_model(base: &mut YamlNode, spec: &YamlNode) {
    let Some(new_origin) = model_origin(spec) else { return };
    let is_other_model = model_origin(base).is_some_and(|old_origin| old_origin != new_origin);
    let (origin_key, _) = new_origin;
    let Some(entries) = base.entries_mut("model") else { return };
    entries.retain(|entry| match entry.key.as_str() {
        "revision" => origin_key == "hub" && !is_other_model,
        "follow" => origin_key == "hub",
        "file" => !is_other_model,
        // A pinned engine has its adapters built in.
        "lora" | "prompt_tuning" => origin_key != "engine",
        key => !ORIGIN_KEYS.contains(&key),
    });
}

/// Drops the base's values that the spec replaces as a whole, so that the two are not merged key by key.
fn drop_replaced_values(base: &mut YamlNode, spec: &YamlNode) {
    for key in SOURCE_KEYS {
        if spec.get(key).is_some_and(has_origin)
            && let Some(entries) = base.entries_mut(key)
        {
            entries.clear();
        }
    }
    // A pinned engine is quantized already.
    if spec.get("model.engine").is_some() {
        for key in DETAIL_KEYS {
            remove_key(base, "quantization", key);
        }
    }
    // The spec's own calibration file is not in the base's dataset.
    if spec.get("quantization.calibration.file").is_some() {
        remove_key(base, CALIBRATION, "hub");
        remove_key(base, CALIBRATION, "revision");
    }
    if let Some(overrides) = spec.get(OVERRIDES) {
        for entry in overrides.entries() {
            remove_key(base, OVERRIDES, &entry.key);
        }
    }
    if let Some(adapters) = spec.get(ADAPTERS) {
        for adapter in adapters.entries() {
            if has_origin(&adapter.value) {
                remove_key(base, ADAPTERS, &adapter.key);
            }
        }
    }
}

/// Removes from both trees the mappings and adapters that the spec sets to null.
fn apply_removals(base: &mut YamlNode, spec: &mut YamlNode) {
    for dotted_key in SOURCE_KEYS.into_iter().chain(REMOVABLE_KEYS) {
        if spec.get(dotted_key).is_some_and(YamlNode::is_null) {
            let (section, key) = dotted_key.split_once('.').unwrap_or(("", dotted_key));
            remove_key(base, section, key);
            remove_key(spec, section, key);
        }
    }
    if let Some(adapters) = spec.entries_mut(ADAPTERS) {
        for removed in adapters.extract_if(.., |adapter| adapter.value.is_null()) {
            remove_key(base, ADAPTERS, &removed.key);
        }
    }
}

/// Removes `key` from the mapping at the dotted key `section`, which is empty for the top level.
fn remove_key(root: &mut YamlNode, section: &str, key: &str) {
    let parent = if section.is_empty() { Some(root) } else { root.get_mut(section) };
    if let Some(YamlNode { kind: NodeKind::Map(entries), .. }) = parent {
        entries.retain(|entry| entry.key != key);
    }
}

/// Merges mappings key by key. Any other value in the spec replaces the base's, and null removes it.
fn merge(base: YamlNode, spec: YamlNode) -> YamlNode {
    let NodeKind::Map(mut merged) = base.kind else { return spec };
    let spec_entries = match spec.kind {
        NodeKind::Map(entries) => entries,
        // A section whose lines are all commented out must not drop the base's limits.
        NodeKind::Null => Vec::new(),
        // `serve: true` keeps the base's settings too.
        NodeKind::Scalar { ref text, .. } if check::parse_boolean(text) == Some(true) => Vec::new(),
        _ => return spec,
    };
    for mut entry in spec_entries {
        if let Some(index) = merged.iter().position(|base_entry| base_entry.key == entry.key) {
            let base_entry = merged.remove(index);
            entry.value = merge(base_entry.value, entry.value);
            if entry.value.is_null() {
                continue;
            }
        }
        merged.push(entry);
    }
    YamlNode { line: spec.line, kind: NodeKind::Map(merged) }
}
