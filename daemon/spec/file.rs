//! A spec file into jobs.

use std::path::{Path, PathBuf};

use enginery_model::Problem;
use enginery_model::files::read_limited;

use super::check::{self, excerpt};
use super::rules::{self, NAME_RULE, is_name};
use super::yaml::{self, Kind, Node};
use super::{Fault, Job, Origin, Place};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_DOCUMENTS: usize = 1000;
const MAX_TEMPLATE_BYTES: u64 = 1 << 20;
const MAX_TEXT_BYTES: u64 = 4 << 20;

/// One spec of a file, valid or not.
#[derive(Debug, Clone, PartialEq)]
pub struct Document {
    /// `None` where a fault hides it.
    pub name: Option<String>,
    pub place: Place,
    pub job: Result<Job, Vec<Problem>>,
    /// The other files and folders that the spec names.
    pub inputs: Vec<PathBuf>,
}

/// Every spec in the file. `label` names the file in errors.
pub fn read(path: &Path, label: &str) -> Vec<Document> {
    let place = |line| Place { file: label.into(), line };
    let broken = |Fault { line, problem }| Document {
        name: None,
        place: place(line),
        job: Err(vec![place(line).problem(problem.message, problem.hint)]),
        inputs: Vec::new(),
    };
    let text = match text_of(path, MAX_FILE_BYTES) {
        Ok(text) => text,
        Err(problem) => return vec![broken(Fault { line: 1, problem })],
    };
    // Editors truncate before they write, so an empty file must not remove its jobs.
    if text.trim().is_empty() {
        return vec![broken(Fault::new(1, "the file is empty", "write a spec into it, or delete it"))];
    }
    let documents = yaml::documents(&text);
    if documents.len() > MAX_DOCUMENTS {
        let message = format!("the file has more than the limit of {MAX_DOCUMENTS} specs");
        return vec![broken(Fault::new(1, message, "split it"))];
    }
    let documents = documents.into_iter().map(|root| match root {
        Err(fault) => broken(fault),
        Ok(root) => {
            let mut reading = Reading { path, root: &root, faults: Vec::new(), inputs: Vec::new() };
            let name = reading.name();
            let job = reading.job(name.clone(), place(root.line));
            reading.faults.sort_by_key(|fault| fault.line);
            let located = |Fault { line, problem }| place(line).problem(problem.message, problem.hint);
            let job = job.ok_or_else(|| reading.faults.into_iter().map(located).collect());
            Document { name, place: place(root.line), job, inputs: reading.inputs }
        }
    });
    documents.collect()
}

/// The name of a file's job, unless its spec gives one.
pub fn default_name(file: impl AsRef<Path>) -> String {
    file.as_ref().file_stem().unwrap_or_default().to_string_lossy().into()
}

struct Reading<'a> {
    path: &'a Path,
    root: &'a Node,
    faults: Vec<Fault>,
    inputs: Vec<PathBuf>,
}

impl Reading<'_> {
    fn name(&mut self) -> Option<String> {
        let (name, hint) = match self.root.pair("name").map(|pair| &pair.value.kind) {
            Some(Kind::Scalar { text, .. }) => (text.clone(), NAME_RULE.into()),
            // The schema check reports it.
            Some(_) => return None,
            None => (default_name(self.path), format!("add a `name`, or rename the file; {NAME_RULE}")),
        };
        if !is_name(&name) {
            let message = format!("`{}` cannot be a job's `name`", excerpt(&name));
            self.faults.push(Fault::new(self.root.line_of("name"), message, hint));
            return None;
        }
        Some(name)
    }

    fn job(&mut self, name: Option<String>, place: Place) -> Option<Job> {
        let spec = check::spec(self.root).map_err(|faults| self.faults.extend(faults)).ok()?;
        self.faults.extend(rules::faults(&spec, self.root));
        let template = self.contents("model.chat_template", &spec.model.chat_template, MAX_TEMPLATE_BYTES);
        let gate_text = self.contents("validate.file", &spec.validate.file, MAX_TEXT_BYTES);
        let origin = match &spec.model.path {
            Some(folder) => {
                let folder = self.resolve(folder);
                Origin::folder(folder.canonicalize().unwrap_or(folder))
            }
            None => Origin::Hub {
                repo: spec.model.hub.clone()?,
                revision: spec.model.revision.clone().unwrap_or_else(|| "main".into()),
            },
        };
        let job = Job {
            name: name?,
            place,
            lines: self.root.lines("").into_iter().collect(),
            spec,
            origin,
            template,
            gate_text,
        };
        self.faults.is_empty().then_some(job)
    }

    fn resolve(&mut self, path: &str) -> PathBuf {
        let path = match (path.strip_prefix("~/"), dirs::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => self.path.with_file_name("").join(path),
        };
        let path = std::path::absolute(&path).unwrap_or(path);
        self.inputs.push(path.clone());
        path
    }

    fn contents(&mut self, key: &str, path: &Option<String>, limit: u64) -> Option<String> {
        let named = path.as_deref()?;
        let empty = Problem::new("the file is empty", "fill it, or remove the key");
        let text = text_of(&self.resolve(named), limit);
        let text = text.and_then(|text| if text.trim().is_empty() { Err(empty) } else { Ok(text) });
        let fault = |Problem { message, hint }| {
            Fault::new(self.root.line_of(key), format!("`{key}`: {}: {message}", excerpt(named)), hint)
        };
        text.map_err(|problem| self.faults.push(fault(problem))).ok()
    }
}

/// A text file as people save it: UTF-8 or UTF-16, with or without a byte order mark, with any line ends.
fn text_of(path: &Path, limit: u64) -> Result<String, Problem> {
    let bytes = read_limited(path, "cannot be read", limit).map_err(|error| match error {
        enginery_model::Error::Problem(problem) => problem,
        enginery_model::Error::Io { source, .. } => {
            Problem::new(format!("cannot be read: {source}"), "check the path and its permissions")
        }
    })?;
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    // The YAML parser would take a NUL for the end of the file.
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Problem::new("the file is not UTF-8 text", "save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
