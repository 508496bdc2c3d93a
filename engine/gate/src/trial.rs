//! The checks that need no checkpoint. They end the gate, and are all of it for an engine that was
//! built elsewhere.

use std::path::Path;
use std::sync::Arc;

use enginery_model::Result;
use enginery_model::text::Text;
use enginery_runtime::llama::{self, Devices, Model};
use enginery_runtime::{Load, Server, Serving, Setup};

use crate::engine_file::EngineFile;
use crate::reach::Unaided;
use crate::{Check, Eval, Figures, Limits, Name, Observer, Ran, Skip, Verdict, behaviour, damage, vectors};

/// Taken from the report of the machine that built the engine. They need its checkpoint or its reference.
const CARRIED: [Name; 10] = [
    Name::Weights,
    Name::Tokenizer,
    Name::Settings,
    Name::Conversion,
    Name::Perplexity,
    Name::Context,
    Name::Kl,
    Name::KlP99,
    Name::Top1,
    Name::Cosine,
];

#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub engine: &'a Path,
    pub devices: &'a Devices,
    pub load: Load,
    pub serving: Serving,
    pub threads: usize,
    pub limits: &'a Limits,
    pub eval: Option<&'a Eval>,
}

/// What the tuning leaves for the checks.
#[derive(Default)]
pub struct Tuned {
    pub flash_attention: Option<bool>,
    /// The engine, if the tuning had to load it.
    pub model: Option<Arc<Model>>,
}

/// What is known of an engine that was built elsewhere.
#[derive(Clone, Copy)]
pub struct Adopted<'a> {
    /// The verdict on the same bytes where they were built. Its figures are held to this trial's limits.
    pub verdict: Option<&'a Verdict>,
    /// As against a ready GGUF, whose weights were never compared with a checkpoint.
    pub is_compiled: bool,
}

impl Trial<'_> {
    pub fn adopt(&self, adopted: Adopted, tuned: Tuned, observer: &mut dyn Observer) -> Result<Verdict> {
        let (trial, mut verdict) = (self.with(&tuned), self.carried(adopted.verdict));
        let file = EngineFile::open(self.engine)?;
        // A gate without the check `context` looked at a ready GGUF's weights only for NaN.
        let was_inspected = adopted.verdict.is_some_and(|gated| gated.find(Name::Context).is_some());
        if !adopted.is_compiled && !was_inspected {
            observer.step("weights");
            let weights = damage::check(&file, None, observer)?;
            if weights.passed == Some(false) {
                verdict.replace(weights);
                return Ok(verdict.close(self.limits));
            }
        }

        observer.step("generate");
        let (model, text) = self.open(tuned)?;
        let unaided = Unaided { trial: &trial, file: &file, model: &model, text: &text };
        verdict.add(unaided.finite()?);
        let proven = verdict.find(Name::Context).and_then(|check| check.reach).unwrap_or(0);
        if self.limits.applies(Skip::Context) && proven < file.served_length(self) {
            let mut check = unaided.context()?;
            if let Some(compared) = verdict.figures.reach {
                check.detail +=
                    &format!("; its own gate compared it with the reference up to {compared} positions");
            }
            verdict.replace(check);
        }
        trial.behave((model, text), &mut verdict, observer)?;
        Ok(verdict.close(self.limits))
    }

    pub(crate) fn carried(&self, gated: Option<&Verdict>) -> Verdict {
        let mut verdict = Verdict::new(self.limits);
        for name in CARRIED {
            if verdict.checks.iter().all(|check| check.name != name) {
                let found = gated.and_then(|gated| gated.checks.iter().find(|check| check.name == name));
                verdict.add(match (found, gated) {
                    (Some(check), _) => self.carry(check),
                    (None, Some(_)) => {
                        Check::skipped(name, "the gate that the engine passed had no such check")
                    }
                    (None, None) => Check::skipped(name, "no report came with the engine"),
                });
            }
        }
        if let Some(gated) = gated {
            // Only some checkpoints have this check, so it is not missed where it is absent.
            if let Some(check) = gated.find(Name::Activations) {
                verdict.add(self.carry(check));
            }
            verdict.figures = Figures { tokens_per_second: None, ..gated.figures.clone() };
        }
        verdict
    }

    fn carry(&self, check: &Check) -> Check {
        if check.ran == Ran::Skipped {
            return Check::skipped(check.name, "skipped where the engine was built");
        }
        let limit = match check.name {
            Name::Kl => Some(self.limits.max_kl),
            Name::KlP99 => Some(self.limits.max_kl_p99),
            Name::Top1 => Some(self.limits.min_top1),
            Name::Perplexity => self.limits.max_perplexity,
            Name::Cosine => self.limits.min_cosine,
            _ => None,
        };
        let judge =
            if matches!(check.name, Name::Top1 | Name::Cosine) { Check::at_least } else { Check::at_most };
        let hint = "pin an engine with more bits, or loosen the limit in `validate`";
        let check = match check.value.zip(limit).filter(|_| limit != check.limit) {
            Some((value, limit)) => {
                judge(check.name, "the figure of the engine's own gate", value, limit, hint)
            }
            None => check.clone(),
        };
        Check { ran: Ran::Elsewhere, ..check }
    }

    pub(crate) fn with(self, tuned: &Tuned) -> Self {
        let flash_attention = tuned.flash_attention.or(self.load.flash_attention);
        Self { load: Load { flash_attention, ..self.load }, ..self }
    }

    pub(crate) fn open(&self, tuned: Tuned) -> Result<(Arc<Model>, Arc<Text>)> {
        match tuned.model {
            Some(model) => model.with_text(self.engine),
            None => Model::open(self.engine, self.devices, self.load.batch_size),
        }
    }

    pub(crate) fn behave(
        &self,
        (model, text): (Arc<Model>, Arc<Text>),
        verdict: &mut Verdict,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        if self.limits.min_cosine.is_some() {
            return vectors::behave(self, &model, &text, verdict);
        }
        let (context, setup) = (llama::backend(&model, self.load, self.threads)?, Setup::plain(self.load));
        // Guesses would make a reply depend on the tuning.
        let serving = Serving { lookup: false, prefix_cache_bytes: 0, ..self.serving };
        let server = Server::start(context, None, text.clone(), Setup { serving, ..setup })?;
        behaviour::judge(&server, self.limits, verdict);
        server.stop();
        match self.eval {
            Some(_) if verdict.has_failure() => verdict.add(Check::skipped(Name::Eval, "not reached")),
            Some(eval) => eval.judge((model, text), *self, verdict, observer)?,
            None => {}
        }
        Ok(())
    }
}
