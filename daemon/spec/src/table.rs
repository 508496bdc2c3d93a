//! Reads the operator's files of devices, tools and pods. Each holds a YAML mapping from names to settings.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_base::error::{Error, ErrorClass, Result};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::check;
use crate::location::{LineProblem, SpecLocation};
use crate::schema::schema_for;
use crate::text_file::{MAX_SPEC_BYTES, read_text_file};
use crate::yaml::{self, NodeKind, YamlNode};

/// The entries of a file by their names in lower case, each with its location.
type Entries<T> = BTreeMap<String, (T, SpecLocation)>;

/// Reads the mapping under the key `section` of a file, or the whole file if there is no section.
pub fn load<T: JsonSchema + DeserializeOwned>(path: &Path, section: Option<&str>) -> Result<Entries<T>> {
    let file = path.display().to_string();
    let text = read_text_file(path, MAX_SPEC_BYTES)
        .map_err(|problem| usage_error(&file, vec![LineProblem { line: 0, problem }]))?;
    parse_checked(&file, &text, section)
}

/// Reads a mapping that is compiled into the binary. Users cannot edit it, so its entries need no lines.
pub fn parse_built_in<T: DeserializeOwned>(file: &str, text: &str) -> Result<Entries<T>> {
    let entries: BTreeMap<String, T> = serde_yaml::from_str(text).map_err(|cause| {
        Error::stall(format!("{file}: {cause}"), "this is a fault in Enginery; report it")
    })?;
    let location = SpecLocation { file: file.into(), line: 0 };
    Ok(entries.into_iter().map(|(name, entry)| (name.to_lowercase(), (entry, location.clone()))).collect())
}

fn parse_checked<T: JsonSchema + DeserializeOwned>(
    file: &str,
    text: &str,
    section: Option<&str>,
) -> Result<Entries<T>> {
    let mapping = find_mapping(text, section).map_err(|problem| usage_error(file, vec![problem]))?;
    let schema = schema_for::<T>();
    let mut entries = BTreeMap::new();
    for entry in mapping.entries() {
        let settings =
            check::deserialize_entry(entry, &schema).map_err(|problems| usage_error(file, problems))?;
        let location = SpecLocation { file: file.into(), line: entry.line };
        entries.insert(entry.key.to_lowercase(), (settings, location));
    }
    Ok(entries)
}

fn find_mapping(text: &str, section: Option<&str>) -> Result<YamlNode, LineProblem> {
    let mut documents = yaml::parse_documents(text);
    let root = documents.pop().transpose()?;
    let is_only_document = documents.is_empty();
    let node = match section {
        Some(key) => root.as_ref().and_then(|root| root.get(key)),
        None => root.as_ref(),
    };
    if let Some(mapping @ YamlNode { kind: NodeKind::Map(_), .. }) = node
        && is_only_document
    {
        return Ok(mapping.clone());
    }
    let subject = section.map_or("the file".into(), |key| format!("`{key}`"));
    let page = if section == Some("pods") { "docs/kubernetes.md" } else { "docs/targets.md" };
    let line = node.map_or(0, |node| node.line);
    Err(LineProblem::new(
        line,
        format!("{subject} must be one mapping of names"),
        format!("{page} has an example"),
    ))
}

fn usage_error(file: &str, problems: Vec<LineProblem>) -> Error {
    Error {
        class: ErrorClass::Usage,
        problems: problems.into_iter().map(|problem| problem.in_file(file)).collect(),
    }
}
