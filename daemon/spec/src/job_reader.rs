//! Turns the YAML tree of one spec into a job, and reads the other files that the spec names.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_compiler::calibrate::CalibrationSample;
use enginery_gate::Case;
use enginery_model::{ModelChanges, Problem, ScaledLora};

use crate::cases::parse_cases;
use crate::inputs::SpecInputs;
use crate::job::Job;
use crate::keys::Spec;
use crate::keys::model::Model;
use crate::keys::source::CheckpointSource;
use crate::location::{LineProblem, SpecLocation, excerpt};
use crate::names::{NAME_RULE, default_job_name, is_job_name, is_weights_file};
use crate::origin::Origin;
use crate::quantization::samples;
use crate::yaml::YamlNode;
use crate::{check, rules};

const MAX_TEMPLATE_BYTES: u64 = 1 << 20;
/// The limit on the gate's text and on the file of cases.
const MAX_TEXT_BYTES: u64 = 4 << 20;

/// Reads one spec. A step that fails records its problem and returns `None`, and the later steps still run, so that
/// the user sees all problems at once.
pub struct JobReader<'a, 'b> {
    /// The spec, merged with its bases.
    pub root: &'a YamlNode,
    pub inputs: &'a mut SpecInputs<'b>,
    pub problems: &'a mut Vec<LineProblem>,
}

impl JobReader<'_, '_> {
    /// Returns the spec's `name`, or else the name of its file.
    pub fn read_name(&mut self, spec_file: &Path) -> Option<String> {
        let (name, hint) = match self.root.get("name") {
            // The schema check reports a name that is not text.
            Some(node) => (node.as_text()?.to_owned(), NAME_RULE.to_owned()),
            None => (default_job_name(spec_file), format!("add a `name`, or rename the file; {NAME_RULE}")),
        };
        if !is_job_name(&name) {
            let message = format!("`{}` cannot be a job's `name`", excerpt(&name));
            self.problems.push(LineProblem::new(self.root.line_of("name"), message, hint));
            return None;
        }
        Some(name)
    }

    /// Returns the job, or `None` if the spec has any problem.
    pub fn read_job(&mut self, name: Option<String>, location: SpecLocation) -> Option<Job> {
        let spec = match check::deserialize_spec(self.root) {
            Ok(spec) => spec,
            Err(problems) => {
                self.problems.extend(problems);
                return None;
            }
        };
        self.problems.extend(rules::check_rules(&spec, self.root));

        let template =
            self.read_text("model.chat_template", spec.model.chat_template.as_deref(), MAX_TEMPLATE_BYTES);
        let gate_text = self.read_text("validate.file", spec.validate.file.as_deref(), MAX_TEXT_BYTES);
        let cases = self.read_cases(&spec);
        let samples = self.read_local_samples(&spec);
        let merged_adapters = self.resolve_merged_adapters(&spec.model);
        let reference = spec
            .validate
            .reference
            .as_ref()
            .and_then(|source| self.resolve_source("validate.reference", source));
        let draft_source = spec.serve.as_ref().and_then(|serve| serve.draft_source());
        let draft = draft_source.and_then(|source| self.resolve_source("serve.draft", source));
        let adapters = self.resolve_served_adapters(&spec);
        let origin = self.resolve_model(&spec.model);
        if !self.problems.is_empty() {
            return None;
        }
        Some(Job {
            name: name?,
            location,
            lines: self.root.lines_by_path(),
            origin: origin?,
            changes: checkpoint_changes(&spec.model, merged_adapters?),
            spec,
            reference,
            template,
            gate_text,
            cases,
            samples,
            adapters,
            draft,
        })
    }

    fn read_text(&mut self, key: &str, written_path: Option<&str>, limit: u64) -> Option<String> {
        let written_path = written_path?;
        let text = self.inputs.read_text(written_path, limit);
        self.ok_or_report(text, key, written_path)
    }

    fn read_cases(&mut self, spec: &Spec) -> Option<Vec<Case>> {
        let written_path = &spec.validate.eval.as_ref()?.file;
        let cases = self.inputs.read_text(written_path, MAX_TEXT_BYTES).and_then(|text| parse_cases(&text));
        self.ok_or_report(cases, "validate.eval.file", written_path)
    }

    /// Reads the calibration file, unless it is in a dataset on the Hub. The build fetches such a file.
    fn read_local_samples(&mut self, spec: &Spec) -> Option<Vec<CalibrationSample>> {
        let calibration = spec.quantization.calibration.as_ref()?;
        if calibration.hub.is_some() {
            return None;
        }
        let written_path = calibration.file.as_ref()?;
        let samples =
            self.inputs.resolve_file(written_path).and_then(|path| samples::read(&path, written_path));
        self.ok_or_report(samples, "quantization.calibration.file", written_path)
    }

    fn resolve_merged_adapters(&mut self, model: &Model) -> Option<Vec<Origin>> {
        let mut origins = Vec::new();
        for (key, source) in model.adapters() {
            origins.push(self.resolve_source(&key, source));
        }
        origins.into_iter().collect()
    }

    fn resolve_served_adapters(&mut self, spec: &Spec) -> BTreeMap<String, Origin> {
        let mut origins = BTreeMap::new();
        let Some(serve) = &spec.serve else { return origins };
        for (name, source) in &serve.adapters {
            if let Some(origin) = self.resolve_source(&format!("serve.adapters.{name}"), source) {
                origins.insert(name.clone(), origin);
            }
        }
        origins
    }

    /// Returns where the model comes from. The rules report a model without an origin, and an invalid pin.
    fn resolve_model(&mut self, model: &Model) -> Option<Origin> {
        let file = model.named_file();
        if let Some(repo) = &model.hub {
            Some(Origin::hub(repo, model.revision.as_deref(), file))
        } else if let Some(pin) = &model.engine {
            pin.parse().ok().map(Origin::Engine)
        } else {
            self.resolve_folder("model.path", model.folder()?, file)
        }
    }

    /// Returns where another checkpoint comes from. The rules report a source with neither `hub` nor `path`.
    fn resolve_source(&mut self, key: &str, source: &CheckpointSource) -> Option<Origin> {
        match &source.hub {
            Some(repo) => Some(Origin::hub(repo, source.revision.as_deref(), None)),
            None => self.resolve_folder(&format!("{key}.path"), source.path.as_ref()?, None),
        }
    }

    fn resolve_folder(&mut self, key: &str, written_path: &str, file: Option<&str>) -> Option<Origin> {
        // An invalid file name could lead out of the folder. The rules report it.
        let file = file.filter(|file| is_weights_file(file));
        let folder = self.inputs.resolve_folder(written_path, file);
        Some(Origin::folder(self.ok_or_report(folder, key, written_path)?, file))
    }

    /// Returns what was read from the path that `key` holds, or records the problem at the key's line.
    fn ok_or_report<T>(&mut self, result: Result<T, Problem>, key: &str, written_path: &str) -> Option<T> {
        match result {
            Ok(contents) => Some(contents),
            Err(Problem { message, hint }) => {
                let message = format!("`{key}`: {}: {message}", excerpt(written_path));
                self.problems.push(LineProblem::new(self.root.line_of(key), message, hint));
                None
            }
        }
    }
}

/// Returns what the spec changes in the checkpoint. `adapters` are in the order of [`Model::adapters`].
fn checkpoint_changes(model: &Model, adapters: Vec<Origin>) -> ModelChanges<Origin> {
    // The order in which the user wrote the keys must not change a digest.
    let mut overrides = model.overrides.clone();
    overrides.sort_keys();
    for value in overrides.values_mut() {
        value.sort_all_objects();
    }
    let scales =
        model.lora.iter().map(|lora| ScaledLora { adapter: (), scale: lora.scale.unwrap_or(1.0) }).collect();
    ModelChanges { overrides, lora: scales, ..ModelChanges::default() }.with_adapters(adapters)
}
