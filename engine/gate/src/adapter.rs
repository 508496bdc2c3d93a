//! The check of an adapter that is served beside an engine: both together, against the reference with it merged.

use std::path::Path;

use enginery_model::Result;
use enginery_model::files::GGUF;
use enginery_runtime::llama::Model;

use crate::states::Expected;
use crate::verdict::short;
use crate::{Check, Corpus, Gate, Name, Observer, Verdict, fidelity};

impl Gate<'_> {
    /// For a gate whose `original` has the adapter merged, and that has no `checkpoint`.
    pub fn adapter(
        &self,
        name: &str,
        file: &Path,
        verdict: &mut Verdict,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let text = self.text.expect("a checkpoint has a tokenizer");
        let corpus = Corpus::new(text, self.trial.load, self.trial.limits)?;
        let expected = Expected::compute(self, None, &corpus, observer)?;
        let (model, mut own) = (
            Model::on(self.trial.devices, &self.trial.engine.join(GGUF), &[file.into()], 1)?,
            Verdict::default(),
        );
        fidelity::judge(self, &model, None, &corpus, &expected, &mut own, observer)?;
        let details: Vec<&str> = own.failures().map(|check| check.detail.as_str()).collect();
        let (passed, kl) = (details.is_empty(), own.figures.kl_mean);
        let detail = match (passed, kl) {
            (false, _) => details.join(", and "),
            (true, Some(kl)) => format!("mean KL from the reference with it merged is {}", short(kl)),
            (true, None) => "the checks that are not skipped pass".into(),
        };
        let hint = "check that it was trained on this model; use more bits, or merge it with `model.lora`";
        let check = Check::new(Name::Adapter, passed, format!("with `{name}`, {detail}"), hint);
        verdict.add(check.measured(kl.unwrap_or(f64::NAN), kl.map(|_| self.trial.limits.max_kl)));
        verdict.passed &= passed;
        Ok(())
    }
}
