//! What every family must show. Each has a file here that runs these on its checkpoints from `tests/checkpoints`.

mod deepseek;
mod deepseek_sizes;
mod gemma4;
mod gpt_oss;
mod lfm;
mod llama;
mod mamba;
mod mistral3;
mod qwen;
mod smollm3;

use enginery_compiler::Format;
use enginery_gate::{CheckName, Verdict};
use enginery_model::{Checkpoint, Description, Files, ModelChanges, Part, Role, Weights};
use enginery_reference::Reference;

use crate::gate::Subject;
use crate::golden::{self, assert_agrees, tolerance};
use crate::reference::{distance, logits};
use crate::support::*;

/// The reference, the float32 engine and the tokenizer agree with `transformers`, and so do the log-probabilities that
/// a daemon serves. The engine's come from a prompt that is read in several chunks.
pub fn assert_served_as_in_transformers(case: &Case) {
    case.spec("quantization: {weights: float32, kv_cache: float32}");
    assert_agrees(case);

    // The reference has just agreed with the sample of `transformers`' logits, and gives them at every position.
    let mut prompt = ids(&case.expected["ids"]);
    prompt.truncate(400);
    let expected = log_probabilities(&logits(&golden::open(case), &prompt), &prompt);
    let daemon = case.home.daemon();
    daemon.ready("tiny");
    let body = json!({ "model": "tiny", "prompt": prompt, "echo": true, "max_tokens": 0, "logprobs": 0 });
    let reply = daemon.post("/v1/completions", body).ok();
    let served = &list(&reply["choices"][0]["logprobs"]["token_logprobs"])[1..];
    assert_eq!(served.len(), expected.len());
    for (position, (served, expected)) in served.iter().zip(expected).enumerate() {
        let distance = (served.as_f64().unwrap() as f32 - expected).abs();
        // A log-probability is the difference of a logit and the logits' normalizer.
        assert!(distance < 2.0 * tolerance(case), "token {} is off by {distance}", position + 1);
    }
}

/// The log-probability of each token of a text but the first.
fn log_probabilities(logits: &[f32], text: &[u32]) -> Vec<f32> {
    let rows = logits.chunks(logits.len() / text.len());
    let log_probability = |(row, next): (&[f32], &u32)| {
        let sum: f64 = row.iter().map(|logit| f64::from(*logit).exp()).sum();
        row[*next as usize] - sum.ln() as f32
    };
    rows.zip(&text[1..]).map(log_probability).collect()
}

fn with_prediction_layer(case: &Case) -> enginery_model::Result<Checkpoint> {
    let changes = ModelChanges { prediction_layer: true, ..ModelChanges::default() };
    Checkpoint::open_with_changes(&Files::in_folder(&case.home.path("model")).unwrap(), &changes)
}

/// The reference's prediction layer gives the logits of `transformers`.
pub fn assert_predicts_as_in_transformers(case: &Case) {
    let checkpoint = with_prediction_layer(case).unwrap();
    let reference = Reference::new(&checkpoint);
    let mut expected = case.expected["prediction"].clone();
    let tokens = ids(&expected["ids"]);
    let states = reference.states(&[&tokens], &mut |_| ()).unwrap();
    let logits = reference.logits(&reference.prediction_states(&tokens, &states[0]).unwrap()).unwrap();
    expected["ids"] = json!(tokens[1..]);
    let distance = distance(&logits, &expected);
    assert!(distance < 1e-4, "the prediction layer is off by {distance}");
}

/// Builds the case with this `quantization`, which must pass the gate, and returns the engine's KL.
fn gated_kl(case: &Case, quantization: &str) -> f64 {
    println!("quantization: {quantization}");
    case.spec(&format!("quantization: {quantization}"));
    case.home.build().json()["kl_mean"].as_f64().unwrap()
}

/// It passes the gate by default, and in a type of each kind.
pub fn assert_passes_in_every_precision(case: &Case) {
    case.spec("");
    case.home.build().ok();
    for precision in ["float16", "bfloat16", "int6", "int4", "int3"] {
        gated_kl(case, precision);
    }
}

/// GPTQ brings it closer than plain rounding, folded scales leave it the same model, and `weights: auto` meets a size.
pub fn assert_calibrates(case: &Case) {
    let plain = gated_kl(case, "q4_0");
    let calibrated = gated_kl(case, "{weights: q4_0, calibration: {tokens: 2048}}");
    assert!(calibrated < 0.95 * plain, "{calibrated} against {plain}");

    // At eight bits and with the strongest scales, a fold that changed the model would stand out.
    let folded = gated_kl(case, "{method: smoothquant, alpha: 1, calibration: {tokens: 256}}");
    assert!(folded < 0.005, "{folded}");

    case.spec("quantization: q5_0");
    let size = case.plan()["engine_bytes"].as_u64().unwrap();
    let mixed =
        gated_kl(case, &format!("{{weights: auto, max_size: {size}, calibration: {{tokens: 1024}}}}"));
    assert!(case.home.path("out/model.gguf").metadata().unwrap().len() <= size);
    assert!(mixed < plain, "{mixed} against {plain}");
}

/// The gate's verdict on an int8 engine whose compiler misunderstood the config. Only the engine's behaviour can give
/// the fault away, as the comparison of settings is skipped.
pub fn judge_misdescribed(case: &Case, fault: impl FnOnce(&mut Description)) -> Verdict {
    let subject = Subject::new(case.home.path("model"));
    let mut faulty = subject.bent(|role, first_row, out| subject.checkpoint.read(role, first_row, out));
    fault(&mut faulty.model);
    subject.judge(&subject.checkpoint, &subject.compile(&faulty, Format::Q8_0), Format::Q8_0)
}

/// The gate's verdict on a float16 engine of the case, if the true model differed from it by `change`. Random weights
/// respond to some faults by less than the limits of int8 allow.
pub fn judge_against(case: &Case, change: impl FnOnce(&mut Description)) -> Verdict {
    let subject = Subject::new(case.home.path("model"));
    let mut truth = subject.bent(|role, first_row, out| subject.checkpoint.read(role, first_row, out));
    change(&mut truth.model);
    subject.judge(&truth, &subject.compile(&subject.checkpoint, Format::F16), Format::F16)
}

/// The gate's verdict on an int8 engine whose compiler changed the values of this part in every layer.
pub fn judge_miswritten(case: &Case, part: Part, fault: impl Fn(&mut [f32]) + Sync) -> Verdict {
    let subject = Subject::new(case.home.path("model"));
    let faulty = subject.bent(|role: Role, first_row, out| {
        subject.checkpoint.read(role, first_row, out)?;
        if role.part() == Some(part) {
            fault(out);
        }
        Ok(())
    });
    subject.judge(&subject.checkpoint, &subject.compile(&faulty, Format::Q8_0), Format::Q8_0)
}

/// The first check that fails is this one. Random weights also fail the checks that read the engine's replies, so a
/// test must name the check that finds its fault.
#[track_caller]
pub fn assert_refused_by(verdict: &Verdict, check: CheckName) {
    crate::gate::assert_refused(verdict, check, &[]);
}
