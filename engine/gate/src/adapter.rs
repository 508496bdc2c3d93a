//! The check `adapter`: the engine with a LoRA adapter beside it, against the reference with that adapter merged.

use std::path::Path;

use enginery_model::Result;
use enginery_model::files::GGUF;
use enginery_runtime::llama::LlamaModel;

use crate::check::{Check, CheckName, three_digits};
use crate::corpus::Corpus;
use crate::gate::Gate;
use crate::logits;
use crate::observer::ProgressObserver;
use crate::reference_states::ReferenceStates;
use crate::verdict::Verdict;

impl Gate<'_> {
    /// Adds the check of the adapter in `file` to the engine's finished verdict. This gate's `original` must have
    /// the adapter merged, and it must have no `checkpoint`.
    pub fn check_adapter(
        &self,
        name: &str,
        file: &Path,
        verdict: &mut Verdict,
        observer: &mut dyn ProgressObserver,
    ) -> Result<()> {
        let text = self.text.expect("a checkpoint has a tokenizer");
        let corpus = Corpus::for_generation(text, self.setup.load, self.setup.limits)?;
        let states = ReferenceStates::compute(self, None, &corpus, observer)?;
        let model =
            LlamaModel::load_on(self.setup.devices, &self.setup.engine.join(GGUF), &[file.into()], 1)?;
        let mut adapter_verdict = Verdict::default();
        logits::add_checks(self, &model, None, &corpus, &states, &mut adapter_verdict, observer)?;

        let failures: Vec<&str> = adapter_verdict.failures().map(|check| check.detail.as_str()).collect();
        let passed = failures.is_empty();
        let mean_kl = adapter_verdict.figures.kl_mean;
        let detail = if !passed {
            failures.join(", and ")
        } else if let Some(kl) = mean_kl {
            format!("mean KL from the reference with it merged is {}", three_digits(kl))
        } else {
            "the checks that are not skipped pass".into()
        };
        let hint = "check that it was trained on this model; use more bits, or merge it with `model.lora`";
        let mut check = Check::new(CheckName::Adapter, passed, format!("with `{name}`, {detail}"), hint);
        if let Some(kl) = mean_kl {
            check = check.with_value(kl, Some(self.setup.limits.max_kl));
        }
        verdict.add(check);
        verdict.passed &= passed;
        Ok(())
    }
}
