//! A spec file into jobs.

use std::path::{Path, PathBuf};

use enginery_model::{Changes, Problem};

use crate::check::{self, excerpt};
use crate::inputs::{Inputs, MAX_SPEC_BYTES, text_of};
use crate::keys::Source;
use crate::rules::{self, NAME_RULE, is_name};
use crate::yaml::{self, Kind, Node};
use crate::{Fault, Job, Labels, Origin, Place, cases, extends};

const MAX_DOCUMENTS: usize = 1000;
const MAX_TEMPLATE_BYTES: u64 = 1 << 20;
const MAX_TEXT_BYTES: u64 = 4 << 20;

/// One spec of a file, valid or not.
#[derive(Debug, Clone, PartialEq)]
pub struct Document {
    /// `None` where a fault hides it.
    pub name: Option<String>,
    pub place: Place,
    /// `None` where a fault may hide them.
    pub labels: Option<Labels>,
    /// As far as a fault lets them be seen.
    pub aliases: Vec<String>,
    pub job: Result<Job, Vec<Problem>>,
    /// The other files and folders that the spec names.
    pub inputs: Vec<PathBuf>,
}

/// Every spec in the file. `label` names the file in errors. `commit` is the folder that
/// a spec from git cannot leave.
pub fn read(path: &Path, label: &str, commit: Option<&Path>) -> Vec<Document> {
    let place = |line| Place { file: label.into(), line };
    let broken = |Fault { line, problem }| Document {
        name: None,
        labels: None,
        aliases: Vec::new(),
        place: place(line),
        job: Err(vec![place(line).problem(problem.message, problem.hint)]),
        inputs: Vec::new(),
    };
    let text = match text_of(path, MAX_SPEC_BYTES) {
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
            let mut inputs = Inputs::new(path, commit);
            let (root, faults) = match extends::resolve(root.clone(), &mut inputs) {
                Ok(root) => (root, Vec::new()),
                Err(faults) => (root, faults),
            };
            let is_whole = faults.is_empty();
            let mut reading = Reading { path, root: &root, faults, inputs };
            // Without its base, the file's name is only a guess.
            let name = (is_whole || root.pair("name").is_some()).then(|| reading.name()).flatten();
            let job = is_whole.then(|| reading.job(name.clone(), place(root.line))).flatten();
            let labels =
                Some(labels(&root)).filter(|labels| job.is_some() || (is_whole && !labels.is_empty()));
            reading.faults.sort_by_key(|fault| fault.line);
            let located = |Fault { line, problem }| place(line).problem(problem.message, problem.hint);
            let job = job.ok_or_else(|| reading.faults.into_iter().map(located).collect());
            let aliases = aliases(&root);
            Document { name, place: place(root.line), labels, aliases, job, inputs: reading.inputs.named }
        }
    });
    documents.collect()
}

/// The name of a file's job, unless its spec gives one.
pub fn default_name(file: impl AsRef<Path>) -> String {
    file.as_ref().file_stem().unwrap_or_default().to_string_lossy().into()
}

fn labels(root: &Node) -> Labels {
    let Some(Kind::Map(pairs)) = root.pair("labels").map(|pair| &pair.value.kind) else {
        return Labels::new();
    };
    let labels = pairs.iter().filter_map(|pair| match &pair.value.kind {
        Kind::Scalar { text, .. } => Some((pair.key.clone(), text.clone())),
        _ => None,
    });
    labels.collect()
}

fn aliases(root: &Node) -> Vec<String> {
    let aliases = root.pair("serve").and_then(|serve| serve.value.pair("aliases"));
    let items = match aliases.map(|pair| &pair.value) {
        Some(Node { kind: Kind::List(items), .. }) => items.iter().collect(),
        other => Vec::from_iter(other),
    };
    let texts = items.into_iter().filter_map(|item| match &item.kind {
        Kind::Scalar { text, .. } => Some(text.clone()),
        _ => None,
    });
    texts.collect()
}

struct Reading<'a> {
    path: &'a Path,
    root: &'a Node,
    faults: Vec<Fault>,
    inputs: Inputs<'a>,
}

impl<'a> Reading<'a> {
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
        let (model, validate) = (&spec.model, &spec.validate);
        let template = self.input("model.chat_template", model.chat_template.as_ref(), |inputs, named| {
            inputs.text(named, MAX_TEMPLATE_BYTES)
        });
        let gate_text = self.input("validate.file", validate.file.as_ref(), |inputs, named| {
            inputs.text(named, MAX_TEXT_BYTES)
        });
        let cases = self.input(
            "validate.eval.file",
            validate.eval.as_ref().map(|eval| &eval.file),
            |inputs, named| cases::parse(&inputs.text(named, MAX_TEXT_BYTES)?),
        );
        let own = spec.quantization.calibration.as_ref().filter(|calibration| calibration.hub.is_none());
        let samples = self.input(
            "quantization.calibration.file",
            own.and_then(|own| own.file.as_ref()),
            |inputs, named| crate::quantization::samples::read(&inputs.file(named)?, named),
        );
        let adapters: Vec<_> = model.adapters().map(|(key, source)| self.source(&key, source)).collect();
        let reference =
            validate.reference.as_ref().and_then(|source| self.source("validate.reference", source));
        let serve = spec.serve.clone().unwrap_or_default();
        let draft = serve.draft.as_ref().and_then(|source| self.source("serve.draft", source));
        let unmerged = serve.adapters.iter().filter_map(|(name, source)| {
            Some((name.clone(), self.source(&format!("serve.adapters.{name}"), source)?))
        });
        let unmerged = unmerged.collect();
        let (folder, file) = model.folder_and_file();
        let origin = match (&model.hub, &model.engine) {
            (Some(repo), _) => Origin::hub(repo, model.revision.as_deref(), file),
            (None, Some(engine)) => Origin::Engine(engine.parse().ok()?),
            (None, None) => self.folder("model.path", folder?, file)?,
        };
        let scales = model.lora.iter().map(|lora| ((), lora.scale.unwrap_or(1.0)));
        let mut changes =
            Changes { overrides: model.overrides.clone(), lora: scales.collect(), ..Changes::default() };
        changes.overrides.sort_keys();
        changes.overrides.values_mut().for_each(serde_json::Value::sort_all_objects);
        let changes = changes.with(adapters.into_iter().collect::<Option<Vec<_>>>()?);
        let lines = self.root.lines("").into_iter().collect();
        let job = Job {
            name: name?,
            place,
            lines,
            spec,
            origin,
            changes,
            reference,
            template,
            gate_text,
            cases,
            samples,
            adapters: unmerged,
            draft,
        };
        self.faults.is_empty().then_some(job)
    }

    /// The rules report one that names neither.
    fn source(&mut self, key: &str, source: &Source) -> Option<Origin> {
        match &source.hub {
            Some(repo) => Some(Origin::hub(repo, source.revision.as_deref(), None)),
            None => self.folder(&format!("{key}.path"), source.path.as_ref()?, None),
        }
    }

    fn folder(&mut self, key: &str, named: &str, file: Option<&str>) -> Option<Origin> {
        // The rules report a name that would lead out of the folder.
        let file = file.filter(|file| rules::is_file(file));
        let folder = self.input(key, Some(&named.into()), |inputs, named| inputs.folder(named, file))?;
        Some(Origin::folder(folder, file))
    }

    fn input<T>(
        &mut self,
        key: &str,
        named: Option<&String>,
        read: impl FnOnce(&mut Inputs<'a>, &str) -> Result<T, Problem>,
    ) -> Option<T> {
        let named = named?;
        let fault = |Problem { message, hint }| {
            Fault::new(self.root.line_of(key), format!("`{key}`: {}: {message}", excerpt(named)), hint)
        };
        read(&mut self.inputs, named).map_err(|problem| self.faults.push(fault(problem))).ok()
    }
}
