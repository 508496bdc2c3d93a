//! The checks that need no checkpoint. They end the gate, and are all of it for an engine that was
//! built elsewhere.

use std::path::Path;
use std::sync::Arc;

use enginery_model::Result;
use enginery_model::text::Text;
use enginery_runtime::llama::{Context, Devices, Model};
use enginery_runtime::{Load, Server, Serving, Setup};

use crate::{Check, Eval, Figures, Limits, Name, Observer, Ran, Verdict, behaviour, vectors};

/// Taken from the report of the machine that built the engine, and not run again.
const CARRIED: [Name; 9] = [
    Name::Weights,
    Name::Finite,
    Name::Tokenizer,
    Name::Conversion,
    Name::Perplexity,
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

impl Trial<'_> {
    /// `gated` is the verdict on the same bytes where they were built. Its figures are held to these limits.
    pub fn adopt(&self, gated: Option<&Verdict>, observer: &mut dyn Observer) -> Result<Verdict> {
        self.adopt_tuned(gated, Tuned::default(), observer)
    }

    pub fn adopt_tuned(
        &self,
        gated: Option<&Verdict>,
        tuned: Tuned,
        observer: &mut dyn Observer,
    ) -> Result<Verdict> {
        let mut verdict = self.carried(gated);
        observer.step("generate");
        self.with(&tuned).behave(self.open(tuned)?, &mut verdict, observer)?;
        Ok(verdict.close(self.limits))
    }

    pub(crate) fn carried(&self, gated: Option<&Verdict>) -> Verdict {
        let mut verdict = Verdict::new(self.limits);
        for name in CARRIED {
            if verdict.checks.iter().all(|check| check.name != name) {
                let found = gated.and_then(|gated| gated.checks.iter().find(|check| check.name == name));
                verdict.add(found.map_or(Check::skipped(name, "no report came with the engine"), |check| {
                    self.carry(check)
                }));
            }
        }
        if let Some(gated) = gated {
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
            None => Model::open(self.engine, self.devices),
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
        let (context, setup) = (Context::new(&model, self.load, self.threads)?, Setup::plain(self.load));
        // Guesses would make a reply depend on the tuning.
        let serving = Serving { lookup: false, prefix_cache_bytes: 0, ..self.serving };
        let server = Server::start(Box::new(context), None, text.clone(), Setup { serving, ..setup })?;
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
