//! `extends`: a spec on top of the one in another file.

use std::path::{Path, PathBuf};

use enginery_model::Problem;

use crate::check::{self, excerpt};
use crate::inputs::{Inputs, MAX_SPEC_BYTES};
use crate::quantization::DETAILS;
use crate::yaml::{self, Kind, Node, Pair};
use crate::{Fault, keys};

const MAX_BASES: usize = 8;
/// A base's paths are relative to the base.
const PATHS: [&str; 7] = [
    "serve.draft.path",
    "model.path",
    "model.chat_template",
    "model.prompt_tuning.path",
    "validate.file",
    "validate.eval.file",
    "validate.reference.path",
];
/// Beside the model's own, these name a folder or a repository.
const SOURCES: [&str; 3] = ["model.prompt_tuning", "validate.reference", "serve.draft"];
const ADAPTERS: &str = "serve.adapters";
const OVERRIDES: &str = "model.overrides";
/// Only one of these can say where the model comes from.
const ORIGINS: [&str; 3] = ["hub", "path", "engine"];

/// What comes from a base gets the line of `extends`.
pub fn resolve(spec: Node, inputs: &mut Inputs) -> Result<Node, Vec<Fault>> {
    inherit(spec, Path::new(""), inputs, &mut Vec::new())
}

/// `folder` holds the spec's file, and is relative to the first spec's folder.
fn inherit(
    spec: Node,
    folder: &Path,
    inputs: &mut Inputs,
    chain: &mut Vec<PathBuf>,
) -> Result<Node, Vec<Fault>> {
    // The schema check reports any other kind of value.
    let Some(Pair { line, value: Node { kind: Kind::Scalar { text, .. }, .. }, .. }) = spec.pair("extends")
    else {
        return Ok(spec);
    };
    let (line, named, file) = (*line, excerpt(text), beside(folder, text));
    let within = |faults: Vec<Fault>| -> Vec<Fault> {
        let located = faults.into_iter().map(|Fault { line: at, problem }| {
            Fault::new(line, format!("`extends`: {named}:{at}: {}", problem.message), problem.hint)
        });
        located.collect()
    };
    let refuse =
        |Problem { message, hint }| vec![Fault::new(line, format!("`extends`: {named}: {message}"), hint)];

    let path = inputs.file(&file).map_err(refuse)?;
    let path = path.canonicalize().unwrap_or(path);
    if chain.contains(&path) || chain.len() >= MAX_BASES {
        let message = format!("the bases form a circle, or are more than the limit of {MAX_BASES}");
        return Err(refuse(Problem::new(message, "remove one `extends`")));
    }
    chain.push(path);
    let Ok([base]) =
        <[_; 1]>::try_from(yaml::documents(&inputs.text(&file, MAX_SPEC_BYTES).map_err(refuse)?))
    else {
        return Err(refuse(Problem::new("a base must hold exactly one spec", "give it a file of its own")));
    };
    let mut base = base.map_err(|fault| within(vec![fault]))?;
    let folder = Path::new(&file).with_file_name("");
    expand(&mut base);
    let rebase = |node: Option<&mut Node>| {
        if let Some(Kind::Scalar { text, .. }) = node.map(|node| &mut node.kind) {
            *text = beside(&folder, text);
        }
    };
    if base.at("quantization.calibration.hub").is_none() {
        rebase(base.at("quantization.calibration.file"));
    }
    PATHS.into_iter().for_each(|key| rebase(base.at(key)));
    if let Some(Kind::List(adapters)) = base.at("model.lora").map(|node| &mut node.kind) {
        adapters.iter_mut().for_each(|adapter| rebase(adapter.at("path")));
    }
    pairs(base.at(ADAPTERS)).into_iter().flatten().for_each(|adapter| rebase(adapter.value.at("path")));
    let mut base = inherit(base, &folder, inputs, chain).map_err(within)?;
    check::base(&base).map_err(within)?;
    base.move_to(line);

    let mut spec = spec;
    expand(&mut spec);
    drop_other_origin(&mut base, &spec);
    for key in SOURCES {
        if spec.at(key).is_some_and(|own| has_origin(own)) {
            pairs(base.at(key)).into_iter().for_each(Vec::clear);
        }
    }
    drop_replaced(&mut base, &mut spec);
    Ok(merge(base, spec))
}

fn pairs(node: Option<&mut Node>) -> Option<&mut Vec<Pair>> {
    if let Kind::Map(pairs) = &mut node?.kind { Some(pairs) } else { None }
}

fn has_origin(source: &Node) -> bool {
    ORIGINS.iter().any(|origin| source.pair(origin).is_some())
}

fn beside(folder: &Path, path: &str) -> String {
    if path.starts_with("~/") { path.into() } else { folder.join(path).to_string_lossy().into() }
}

/// Short forms become mappings, so that they merge key by key.
fn expand(spec: &mut Node) {
    for Pair { key, line, value } in pairs(Some(spec)).into_iter().flatten() {
        let Kind::Scalar { text, .. } = &value.kind else { continue };
        if let Some(inner) = keys::long_form(key, text) {
            value.kind = Kind::Map(vec![Pair { key: inner.into(), line: *line, value: value.clone() }]);
        }
    }
}

/// A revision and a file belong to the model that they were written for.
fn drop_other_origin(base: &mut Node, spec: &Node) {
    let origin = |model: &Node| {
        ORIGINS.into_iter().find_map(|key| match &model.pair(key)?.value.kind {
            Kind::Scalar { text, .. } => Some((key, text.clone())),
            _ => None,
        })
    };
    let (Some(new), Some(model)) =
        (spec.pair("model").and_then(|pair| origin(&pair.value)), base.at("model"))
    else {
        return;
    };
    let replaced = origin(model).is_some_and(|old| old != new);
    if let Some(pairs) = pairs(Some(model)) {
        pairs.retain(|pair| match pair.key.as_str() {
            "revision" => new.0 == "hub" && !replaced,
            "follow" => new.0 == "hub",
            "file" => !replaced,
            // The engine was built with them.
            "lora" | "prompt_tuning" => new.0 != "engine",
            key => !ORIGINS.contains(&key),
        });
    }
}

/// These mappings are values, not sections: null removes one, and an override replaces the base's whole.
fn drop_replaced(base: &mut Node, spec: &mut Node) {
    let remove = |node: &mut Node, outer: &str, key: &str| {
        let within = if outer.is_empty() { Some(node) } else { node.at(outer) };
        pairs(within).into_iter().for_each(|pairs| pairs.retain(|pair| pair.key != key));
    };
    if spec.at("model.engine").is_some() {
        // The engine was built with them.
        DETAILS.into_iter().for_each(|key| remove(base, "quantization", key));
    }
    // A file lies in a dataset or beside a spec.
    if spec.at("quantization.calibration.file").is_some() {
        ["hub", "revision"].into_iter().for_each(|key| remove(base, "quantization.calibration", key));
    }
    let others = [OVERRIDES, ADAPTERS, "quantization.activations", "quantization.calibration", "publish"];
    for path in SOURCES.into_iter().chain(others) {
        if let Some(Kind::Null) = spec.at(path).map(|node| &node.kind) {
            let (outer, key) = path.split_once('.').unwrap_or(("", path));
            remove(base, outer, key);
            remove(spec, outer, key);
        }
    }
    pairs(spec.at(OVERRIDES)).into_iter().flatten().for_each(|pair| remove(base, OVERRIDES, &pair.key));
    if let Some(own) = pairs(spec.at(ADAPTERS)) {
        let is_null = |pair: &Pair| matches!(pair.value.kind, Kind::Null);
        let replacing = own.iter().filter(|pair| is_null(pair) || has_origin(&pair.value));
        replacing.for_each(|pair| remove(base, ADAPTERS, &pair.key));
        own.retain(|pair| !is_null(pair));
    }
}

/// Mappings merge; all else replaces. Null removes a value, but not a section: one whose lines are
/// all commented out must not drop the base's limits.
fn merge(base: Node, mut over: Node) -> Node {
    let Kind::Map(mut inherited) = base.kind else { return over };
    let own = match over.kind {
        Kind::Map(own) => own,
        Kind::Null => Vec::new(),
        Kind::Scalar { ref text, .. } if check::boolean(text) == Some(true) => Vec::new(),
        _ => return over,
    };
    for mut pair in own {
        if let Some(at) = inherited.iter().position(|old| old.key == pair.key) {
            pair.value = merge(inherited.remove(at).value, pair.value);
            if matches!(pair.value.kind, Kind::Null) {
                continue;
            }
        }
        inherited.push(pair);
    }
    over.kind = Kind::Map(inherited);
    over
}
