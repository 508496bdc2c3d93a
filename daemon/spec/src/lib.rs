//! Specs: what users write, and the jobs that they define.

mod cases;
mod check;
mod extends;
mod file;
mod inputs;
mod keys;
pub mod likeness;
mod origin;
mod outline;
mod publish;
pub mod quantization;
mod rules;
mod runtimes;
mod sdk;
mod select;
mod serve;
pub mod table;
mod target;
pub mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use enginery_base::clock;
use enginery_base::digests::Digests;
use enginery_base::error::Error;
use enginery_compiler::calibrate::{Method, Sample};
use enginery_compiler::shard::Split;
use enginery_compiler::{Format, Request};
use enginery_gate::{Case, Skip, WINDOW};
use enginery_model::{Changes, Problem, digest};
use enginery_runtime::KvCache;
use serde::{Deserialize, Serialize};

pub use self::check::excerpt;
pub use self::file::{Document, default_name, read};
pub use self::inputs::{MAX_SPEC_BYTES, confine, is_relative, text_of};
pub use self::keys::{Spec, schema};
pub use self::origin::{DATASETS, EnginePin, Origin};
pub use self::outline::{Effect, Outline};
pub use self::publish::Publish;
use self::quantization::{Quantization, Weights};
pub use self::rules::{NAME_RULE, is_hub_id, is_name, is_revision};
pub use self::sdk::Requirement;
pub use self::select::{Labels, Selector};
pub use self::serve::{Serve, SpecialTokens, TokenIds, Tokenization};
pub use self::target::{Hardware, Options, Runtime};

/// A valid spec, with all that it refers to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub place: Place,
    /// The line of each key that the spec gives.
    lines: BTreeMap<String, usize>,
    pub spec: Spec,
    pub origin: Origin,
    /// `model.overrides` and the adapters.
    #[serde(default)]
    pub changes: Changes<Origin>,
    /// `validate.reference`.
    #[serde(default)]
    pub reference: Option<Origin>,
    /// The contents of `model.chat_template`.
    pub template: Option<String>,
    /// The contents of `validate.file`.
    pub gate_text: Option<String>,
    /// The contents of `validate.eval.file`.
    pub cases: Option<Vec<Case>>,
    /// The contents of `quantization.calibration.file`, unless that is on the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<Vec<Sample>>,
    /// `serve.adapters`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, Origin>,
    /// `serve.draft`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Origin>,
}

/// What the daemon must know of a spec besides its inputs and `serve`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub labels: Labels,
    pub suspend: bool,
    /// In milliseconds.
    pub follow: Option<i64>,
    /// A digest of what the spec says of the recipe. It stays the same when the checkpoint changes upstream.
    pub shape: String,
    /// The origins of `serve.adapters`, by the adapters' names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub adapters: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    /// 0 for a job that has no file.
    pub line: usize,
}

impl Job {
    /// The job of a spec that only names a model on the Hub.
    pub fn of_hub_model(repo: &str, revision: Option<&str>) -> Self {
        Self {
            name: repo.rsplit('/').next().unwrap_or(repo).into(),
            place: Place { file: repo.into(), line: 0 },
            lines: BTreeMap::new(),
            spec: Spec::default(),
            origin: Origin::hub(repo, revision, None),
            changes: Changes::default(),
            reference: None,
            template: None,
            gate_text: None,
            cases: None,
            samples: None,
            adapters: BTreeMap::new(),
            draft: None,
        }
    }

    /// What builds its `serve.draft`.
    pub fn draft_job(&self) -> Option<Self> {
        let (origin, mut spec) = (self.draft.clone()?, Spec::default());
        (spec.target.hardware, spec.target.batch_size) =
            (self.spec.target.hardware, self.spec.target.batch_size);
        spec.serve = Some(Serve { prefix_cache: Some("0".into()), ..Serve::default() });
        // A draft cannot change a reply, so a short gate will do.
        spec.validate.tokens = Some(WINDOW);
        spec.validate.skip = vec![Skip::Tokenizer, Skip::Turns, Skip::Generation];
        Some(Self {
            place: self.place_of("serve.draft"),
            origin,
            spec,
            ..Self::of_hub_model(&self.name, None)
        })
    }

    /// Of the model, and of all that goes with it.
    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        [&self.origin]
            .into_iter()
            .chain(self.changes.adapters())
            .chain(&self.reference)
            .chain(self.adapters.values())
            .chain(&self.draft)
    }

    /// Stamps each folder with its files' digests, which are the same on every machine.
    pub async fn stamp_by_contents(&mut self, digests: &Digests) -> Result<(), Error> {
        let others = self
            .changes
            .adapters_mut()
            .chain(&mut self.reference)
            .chain(self.adapters.values_mut())
            .chain(&mut self.draft);
        for origin in [&mut self.origin].into_iter().chain(others).collect::<Vec<_>>() {
            let Origin::Folder { path, stamp, file } = origin else { continue };
            let mut all = Vec::new();
            for (name, path) in Origin::used_files(path, file.as_deref()).0 {
                all.push((name, digests.sha256(&path).await?));
            }
            *stamp = digest::of_value(&all);
        }
        Ok(())
    }

    pub fn runtime(&self) -> Runtime {
        self.spec.target.runtime()
    }

    /// What `parallelism` makes of a runtime's `usual` split.
    pub fn split(&self, usual: Split) -> Split {
        let own = &self.spec.parallelism;
        Split {
            tensor: own.tensor.unwrap_or(1),
            pipeline: own.pipeline.unwrap_or(own.layers_per_stage.len().max(1)),
            expert: own.expert.unwrap_or(1),
            virtual_pipeline: own.virtual_pipeline.unwrap_or(1),
            layers_per_stage: own.layers_per_stage.clone(),
            ..usual
        }
    }

    /// What of `serve` goes into the launch command of another runtime.
    fn launched(&self) -> Option<impl Serialize> {
        (!self.runtime().is_embedded()).then(|| self.spec.serve.as_ref().map(|serve| &serve.defaults))
    }

    pub fn replicas(&self) -> usize {
        self.spec.parallelism.data.unwrap_or(1)
    }

    pub fn flash_attention(&self) -> Option<bool> {
        self.spec.serve.as_ref()?.flash_attention.as_ref()?.as_bool()
    }

    /// Whether the gate parses special tokens. Only the user's own cases could spell one, so without those
    /// `serve.special_tokens` needs no new gate.
    pub fn gate_parses_special_tokens(&self) -> bool {
        let Spec { serve, validate, .. } = &self.spec;
        let has_cases = !validate.prompts.is_empty() || validate.eval.is_some();
        has_cases && serve.as_ref().is_some_and(|serve| serve.special_tokens == Some(SpecialTokens::Parse))
    }

    /// A digest of all that a build depends on. Names, places and the rest of `serve` are not part of it.
    pub fn inputs(&self) -> String {
        let (Spec { target, validate, .. }, quantization) = (&self.spec, self.quantization());
        let eval =
            validate.eval.clone().map(|eval| keys::Eval { file: digest::of_value(&self.cases), ..eval });
        let validate = keys::Validate { file: None, reference: None, eval, ..validate.clone() };
        let plain = digest::of_value(&(
            &self.origin,
            &self.template,
            &self.gate_text,
            target,
            quantization,
            validate,
        ));
        // The digest of a spec without these is in users' databases.
        let plain = if self.changes.is_empty() && self.reference.is_none() {
            plain
        } else {
            digest::of_value(&(plain, &self.changes, &self.reference))
        };
        let plain = match (&self.spec.parallelism, &self.spec.publish, self.launched()) {
            (split, None, None) if split.splits().is_empty() => plain,
            more => digest::of_value(&(plain, more)),
        };
        let plain = if self.gate_parses_special_tokens() {
            digest::of_value(&(plain, SpecialTokens::Parse))
        } else {
            plain
        };
        match self.spec.serve.clone().unwrap_or_default() {
            serve if serve.gated_keys().is_empty() && self.replicas() == 1 => plain,
            Serve { use_cache, prefix_cache, attention_sinks, lookup, .. } => {
                let switches = (self.flash_attention(), use_cache, prefix_cache, attention_sinks, lookup);
                digest::of_value(&(plain, switches, &self.adapters, &self.draft, self.replicas()))
            }
        }
    }

    pub fn settings(&self) -> Settings {
        let follow = self.spec.model.follow.as_ref().and_then(|time| clock::duration(time).ok());
        let shape = digest::of_value(&(self.origin.to_string(), &self.template, self.format()));
        let own = Quantization { kv_cache: None, ..self.quantization() };
        let goal = self.aim(self.reference.as_ref().map(Origin::to_string));
        let is_plain = own.details().is_empty() && own.method(true) == Method::Rtn && goal.is_none();
        let shape = if is_plain {
            shape
        } else {
            digest::of_value(&(shape, own.method(true), Quantization { method: None, ..own }, goal))
        };
        let shape = self.launched().map_or(shape.clone(), |launched| {
            digest::of_value(&(
                shape,
                launched,
                &self.spec.target,
                &self.spec.parallelism,
                self.quantization(),
            ))
        });
        let changes = self.changes.with(self.changes.adapters().map(Origin::to_string));
        Settings {
            labels: self.spec.labels.clone(),
            suspend: self.spec.suspend,
            follow: follow.map(|time| time.as_millis() as i64),
            shape: if changes.is_empty() { shape } else { digest::of_value(&(shape, changes)) },
            adapters: self.adapters.iter().map(|(name, origin)| (name.clone(), origin.to_string())).collect(),
        }
    }

    /// A digest of what `weights: auto` aims at, beside `max_size`. `reference` stands for `validate.reference`.
    fn aim(&self, reference: impl Serialize) -> Option<String> {
        let Spec { target, parallelism, quantization, validate, .. } = &self.spec;
        let (length, cache) = (target.sequence_length, self.kv_cache(""));
        quantization.is_auto().then(|| match (&target.memory, &quantization.max_size) {
            (Some(memory), _) => {
                let room = digest::of_value(&(quantization::size(memory), target.batch_size, length, cache));
                if parallelism.splits().is_empty() { room } else { digest::of_value(&(room, parallelism)) }
            }
            (None, Some(_)) => "size".into(),
            (None, None) => {
                let top1 = (validate.skip.contains(&Skip::Top1), validate.min_top1);
                let text =
                    (&self.gate_text, validate.tokens, length.map_or(WINDOW, |length| length.min(WINDOW)));
                digest::of_value(&(validate.max_kl, validate.max_kl_p99, top1, text, cache, reference))
            }
        })
    }

    /// The spec's, with the digest of a local calibration file in place of its name.
    fn quantization(&self) -> Quantization {
        let mut quantization = self.spec.quantization.clone();
        if let Some((calibration, samples)) = quantization.calibration.as_mut().zip(self.samples.as_ref()) {
            calibration.file = Some(digest::of_value(samples));
        }
        quantization
    }

    /// A calibration file on the Hub.
    pub fn dataset(&self) -> Option<Origin> {
        let own = self.spec.quantization.calibration.as_ref()?;
        Some(Origin::hub(
            &format!("{DATASETS}{}", own.hub.as_ref()?),
            own.revision.as_deref(),
            own.file.as_deref(),
        ))
    }

    /// The type that an unquantized checkpoint's weights get.
    pub fn format(&self) -> Format {
        self.spec.quantization.weights.map_or(Format::Q8_0, Weights::format)
    }

    pub fn request(&self) -> Request {
        match self.spec.quantization.weights {
            None => Request::Nothing,
            Some(Weights::Ggml(format)) => Request::Exactly(format),
            Some(precision) => Request::Bits(precision.format()),
        }
    }

    /// The type of the KV cache beside weights of this ggml type.
    pub fn kv_cache(&self, weights: &str) -> KvCache {
        // A tensor split needs flash attention, which has no float32.
        let usual = if weights == "f32" && self.spec.parallelism.tensor <= Some(1) {
            KvCache::Float32
        } else {
            KvCache::Float16
        };
        self.spec.quantization.kv_cache.unwrap_or(usual)
    }

    pub fn text_sha256(&self) -> Option<String> {
        self.gate_text.as_ref().map(|text| digest::of_bytes(text.as_bytes()))
    }

    /// Where a key is, or else the spec.
    pub fn place_of(&self, key: &str) -> Place {
        Place { line: self.lines.get(key).copied().unwrap_or(self.place.line), ..self.place.clone() }
    }

    /// `cause` goes on from the key's name.
    pub fn refusal(&self, key: &str, cause: &str, hint: &str) -> Problem {
        let outer = key.rsplit_once('.').map(|(outer, _)| outer).filter(|_| !self.lines.contains_key(key));
        self.place_of(outer.unwrap_or(key)).problem(format!("`{key}` {cause}"), hint)
    }

    pub fn aliases(&self) -> &[String] {
        self.spec.serve.as_ref().map_or(&[], |serve| &serve.aliases)
    }

    /// Its name and its aliases.
    pub fn names(&self) -> BTreeSet<String> {
        self.aliases().iter().chain([&self.name]).cloned().collect()
    }
}

impl Place {
    /// Says which spec a problem of its checkpoint belongs to.
    pub fn blame(&self, mut error: Error) -> Error {
        for problem in error
            .problems
            .iter_mut()
            .filter(|problem| !problem.message.starts_with(&format!("{}:", self.file)))
        {
            *problem = self.problem(&problem.message, &problem.hint);
        }
        error
    }

    pub fn problem(&self, message: impl fmt::Display, hint: impl Into<String>) -> Problem {
        Problem::new(format!("{self}: {message}"), hint)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.file) } else { write!(f, "{}:{}", self.file, self.line) }
    }
}

/// A problem at a line of the file that is being read.
#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub line: usize,
    pub problem: Problem,
}

impl Fault {
    fn new(line: usize, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { line, problem: Problem::new(message, hint) }
    }
}
