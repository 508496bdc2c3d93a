//! Reads a spec file into its documents, each of which is a job or a list of problems.

use std::path::{Path, PathBuf};

use enginery_model::Problem;

use crate::extends;
use crate::inputs::SpecInputs;
use crate::job::Job;
use crate::job_reader::JobReader;
use crate::labels::Labels;
use crate::location::{LineProblem, SpecLocation};
use crate::text_file::{MAX_SPEC_BYTES, read_text_file};
use crate::yaml::{self, NodeKind, YamlNode};

const MAX_DOCUMENTS: usize = 1000;

/// One spec of a file, valid or not. Of an invalid spec it keeps what can still be read, so that the daemon knows
/// which job is broken.
#[derive(Debug, Clone, PartialEq)]
pub struct SpecDocument {
    /// The job's name, or `None` if a problem hides it.
    pub name: Option<String>,
    pub location: SpecLocation,
    /// The job's labels, or `None` if a problem may hide them.
    pub labels: Option<Labels>,
    /// Those of `serve.aliases` that can be read.
    pub aliases: Vec<String>,
    pub job: Result<Job, Vec<Problem>>,
    /// The other files and folders that the spec names.
    pub inputs: Vec<PathBuf>,
}

/// Reads every spec in the file at `path`, which errors call `display_name`. A spec from git cannot name files outside
/// `commit_folder`.
pub fn read_spec_file(path: &Path, display_name: &str, commit_folder: Option<&Path>) -> Vec<SpecDocument> {
    let roots = match parse_file(path) {
        Ok(roots) => roots,
        Err(problem) => return vec![unreadable_document(display_name, LineProblem { line: 1, problem })],
    };
    let documents = roots.into_iter().map(|root| match root {
        Ok(root) => read_document(root, path, display_name, commit_folder),
        Err(syntax_error) => unreadable_document(display_name, syntax_error),
    });
    documents.collect()
}

fn parse_file(path: &Path) -> Result<Vec<Result<YamlNode, LineProblem>>, Problem> {
    let text = read_text_file(path, MAX_SPEC_BYTES)?;
    // Editors truncate a file before they write it, so an empty file must not remove its jobs.
    if text.trim().is_empty() {
        return Err(Problem::new("the file is empty", "write a spec into it, or delete it"));
    }
    let roots = yaml::parse_documents(&text);
    if roots.len() > MAX_DOCUMENTS {
        return Err(Problem::new(
            format!("the file has more than the limit of {MAX_DOCUMENTS} specs"),
            "split it",
        ));
    }
    Ok(roots)
}

fn unreadable_document(display_name: &str, problem: LineProblem) -> SpecDocument {
    SpecDocument {
        name: None,
        location: SpecLocation { file: display_name.into(), line: problem.line },
        labels: None,
        aliases: Vec::new(),
        job: Err(vec![problem.in_file(display_name)]),
        inputs: Vec::new(),
    }
}

fn read_document(
    root: YamlNode,
    path: &Path,
    display_name: &str,
    commit_folder: Option<&Path>,
) -> SpecDocument {
    let location = SpecLocation { file: display_name.into(), line: root.line };
    let mut inputs = SpecInputs::new(path, commit_folder);
    let (root, mut problems) = match extends::merge_bases(root.clone(), &mut inputs) {
        Ok(merged) => (merged, Vec::new()),
        Err(problems) => (root, problems),
    };
    let has_all_bases = problems.is_empty();

    let mut reader = JobReader { root: &root, inputs: &mut inputs, problems: &mut problems };
    // A base that cannot be read may hold the name, so the file's name is no safe default then.
    let name = if has_all_bases || root.entry("name").is_some() { reader.read_name(path) } else { None };
    let job = if has_all_bases { reader.read_job(name.clone(), location.clone()) } else { None };

    // An invalid spec without labels may only have misspelled the key.
    let labels = readable_labels(&root);
    let labels_are_known = job.is_some() || (has_all_bases && !labels.is_empty());

    problems.sort_by_key(|problem| problem.line);
    SpecDocument {
        name,
        location,
        labels: if labels_are_known { Some(labels) } else { None },
        aliases: readable_aliases(&root),
        job: job.ok_or_else(|| problems.into_iter().map(|problem| problem.in_file(display_name)).collect()),
        inputs: inputs.paths,
    }
}

/// Returns the labels of a spec that may be invalid.
fn readable_labels(root: &YamlNode) -> Labels {
    let mut labels = Labels::new();
    let Some(mapping) = root.get("labels") else { return labels };
    for entry in mapping.entries() {
        if let Some(value) = entry.value.as_text() {
            labels.insert(entry.key.clone(), value.into());
        }
    }
    labels
}

/// Returns the aliases of a spec that may be invalid. A single alias without a list counts too.
fn readable_aliases(root: &YamlNode) -> Vec<String> {
    let Some(aliases) = root.get("serve.aliases") else { return Vec::new() };
    let items = match &aliases.kind {
        NodeKind::List(items) => items.as_slice(),
        _ => std::slice::from_ref(aliases),
    };
    items.iter().filter_map(YamlNode::as_text).map(String::from).collect()
}
