//! A YAML mapping of names to settings, as the operator's files have them.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_base::error::{Class, Error, Result};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::inputs::{MAX_SPEC_BYTES, text_of};
use crate::yaml::{self, Kind, Node};
use crate::{Fault, Place, check, keys};

/// A file that an option names.
pub fn load<T: JsonSchema + DeserializeOwned>(
    path: &Path,
    section: Option<&str>,
) -> Result<BTreeMap<String, (T, Place)>> {
    let place = Place { file: path.display().to_string(), line: 0 };
    let text = text_of(path, MAX_SPEC_BYTES).map_err(|problem| Error {
        class: Class::Usage,
        problems: vec![place.problem(problem.message, problem.hint)],
    })?;
    read(&place.file, &text, section)
}

/// `section` is the key of the file that holds the mapping, unless all of the file does. Each entry comes with its place.
pub fn read<T: JsonSchema + DeserializeOwned>(
    file: &str,
    text: &str,
    section: Option<&str>,
) -> Result<BTreeMap<String, (T, Place)>> {
    let place = |line| Place { file: file.into(), line };
    let refuse = |faults: Vec<Fault>| {
        let problems = faults
            .into_iter()
            .map(|Fault { line, problem }| place(line).problem(problem.message, problem.hint));
        Error { class: Class::Usage, problems: problems.collect() }
    };
    let mut documents = yaml::documents(text);
    let root = documents.pop().transpose().map_err(|fault| refuse(vec![fault]))?;
    let node = root.as_ref().and_then(|root| section.map_or(Some(root), |key| Some(&root.pair(key)?.value)));
    let (Some(Node { kind: Kind::Map(pairs), .. }), true) = (node, documents.is_empty()) else {
        let what = section.map_or("the file".into(), |key| format!("`{key}`"));
        let fault = Fault::new(
            node.map_or(0, |node| node.line),
            format!("{what} must be one mapping of names"),
            if section == Some("pods") {
                "docs/kubernetes.md has an example"
            } else {
                "docs/targets.md has an example"
            },
        );
        return Err(refuse(vec![fault]));
    };
    let schema = keys::schema_of::<T>();
    let entries = pairs.iter().map(|pair| {
        let entry = check::against(&pair.value, &schema, &pair.key).map_err(refuse)?;
        Ok((pair.key.to_lowercase(), (entry, place(pair.line))))
    });
    entries.collect()
}
