//! The gate bites. Faults are planted in engines of SmolLM2-135M, under the default limits.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use enginery_compiler::gguf::Blueprint;
use enginery_compiler::{Format, Precision};
use enginery_gate::{CheckName, Gate, GateSetup, Limits, ProgressObserver, ReferenceWeights, Skip, Verdict};
use enginery_model::files::{COMPANIONS, GGUF};
use enginery_model::text::TextProcessor;
use enginery_model::{Checkpoint, Description, Files, Part, Result, Role, Weights};
use enginery_runtime::ggml::Gguf;
use enginery_runtime::llama::Devices;
use enginery_runtime::{KvCache, Load};
use tempfile::TempDir;

use crate::real::SMOLLM2;
use crate::reference::open;
use crate::support::*;

pub struct Subject {
    files: Files,
    pub checkpoint: Checkpoint,
    text: TextProcessor,
}

/// The checkpoint as a faulty reader or converter would see it.
pub struct Bent<'a, Read> {
    pub model: Description,
    pub true_weights: &'a Checkpoint,
    pub read: Read,
}

impl<Read: Fn(Role, usize, &mut [f32]) -> Result<()> + Sync> Weights for Bent<'_, Read> {
    fn description(&self) -> &Description {
        &self.model
    }

    fn name(&self, role: Role) -> String {
        self.true_weights.name(role)
    }

    fn read(&self, role: Role, first_row: usize, out: &mut [f32]) -> Result<()> {
        (self.read)(role, first_row, out)
    }
}

struct Silent;

impl ProgressObserver for Silent {
    fn step(&mut self, _: &'static str) {}
    fn progress(&mut self, _: u64, _: u64) {}
}

impl Subject {
    pub fn new(folder: PathBuf) -> Self {
        let files = Files::in_folder(&folder).unwrap();
        Self { text: TextProcessor::load(&files, None).unwrap(), files, checkpoint: open(&folder) }
    }

    pub fn bent<Read>(&self, read: Read) -> Bent<'_, Read>
    where
        Read: Fn(Role, usize, &mut [f32]) -> Result<()>,
    {
        Bent { model: self.checkpoint.description().clone(), true_weights: &self.checkpoint, read }
    }

    pub fn compile(&self, weights: &dyn Weights, format: Format) -> TempDir {
        let engine = TempDir::new().unwrap();
        let blueprint = Blueprint::new(weights.description(), &self.text, Precision::new(format)).unwrap();
        blueprint.write(weights, None, &engine.path().join(GGUF), &mut |_| ()).unwrap();
        for (name, path) in self.files.0.iter().filter(|(name, _)| COMPANIONS.contains(&name.as_str())) {
            fs::copy(path, engine.path().join(name)).unwrap();
        }
        engine
    }

    pub fn judge(&self, reference: &dyn Weights, engine: &TempDir, format: Format) -> Verdict {
        // Each fault is to be found in the engine's behaviour, and not only in its keys.
        self.judge_skipping(reference, engine, format, &[Skip::Settings])
    }

    pub fn judge_skipping(
        &self,
        reference: &dyn Weights,
        engine: &TempDir,
        format: Format,
        skip: &[Skip],
    ) -> Verdict {
        let load = Load::new(1, 4096.min(reference.description().positions), KvCache::Float16);
        let limits = Limits::defaults(&reference.description().into(), format.bits(), load.kv_cache);
        let drafts = reference.description().prediction_layer.is_some();
        let gate = Gate {
            checkpoint: Some(ReferenceWeights { weights: reference, id: "" }),
            transforms: Default::default(),
            original: None,
            text: Some(&self.text),
            setup: GateSetup {
                devices: &Devices::default().with_prediction_layer(drafts),
                engine: engine.path(),
                load,
                serving: Default::default(),
                threads: 1,
                limits: &Limits { tokens: Some(512), skip: skip.into(), ..limits },
                eval: None,
            },
            cache: &engine.path().join("cache"),
        };
        gate.run(&mut Silent).unwrap()
    }

    /// At four bits, where the limits are loosest.
    pub fn judge_converter(&self, faulty: &dyn Weights) -> Verdict {
        self.judge(&self.checkpoint, &self.compile(faulty, Format::Q4K), Format::Q4K)
    }

    pub fn with_rotary_base(&self, base: f64) -> Verdict {
        let mut bent = self.bent(|role, first, out| self.checkpoint.read(role, first, out));
        bent.model.rope.as_mut().unwrap().base = base;
        self.judge_converter(&bent)
    }

    pub fn with_swapped_experts(&self) -> Verdict {
        self.judge_converter(&self.bent(|role, first, out| {
            let role = match role {
                Role::Expert { layer: 1, part, expert: expert @ (2 | 3) } => {
                    Role::Expert { layer: 1, part, expert: expert ^ 1 }
                }
                other => other,
            };
            self.checkpoint.read(role, first, out)
        }))
    }
}

pub static SMALL: LazyLock<Subject> = LazyLock::new(|| Subject::new(Home::online().fetch(SMOLLM2)));

/// The first check that fails is this one, and the refusal has these words and advice.
#[track_caller]
pub fn assert_refused(verdict: &Verdict, check: CheckName, words: &[&str]) {
    let refusal = verdict.refusal().unwrap_or_else(|| panic!("it passed: {verdict:#?}"));
    println!("{refusal}");
    assert_eq!(verdict.failures().next().unwrap().name, check, "{refusal}");
    assert_has(format!("{refusal}\nhint: {}", refusal.hint), words);
}

#[test]
fn the_engine_in_which_faults_are_planted_is_sound() {
    assert_eq!(SMALL.judge_converter(&SMALL.checkpoint).refusal(), None);
}

#[test]
fn a_missing_rotary_permutation_is_refused() {
    let model = SMALL.checkpoint.description();
    let (size, width) = (model.attention().head_size, model.hidden);
    // Undoes beforehand what the compiler is about to do.
    let unpermuted = SMALL.bent(|role, first, out| {
        let Role::Weight { part: Part::Query | Part::Key, .. } = role else {
            return SMALL.checkpoint.read(role, first, out);
        };
        out.chunks_mut(width).zip(first..).try_for_each(|(out, row)| {
            let within = row % size;
            SMALL.checkpoint.read(role, row - within + 2 * (within % (size / 2)) + within / (size / 2), out)
        })
    });
    assert_refused(
        &SMALL.judge_converter(&unpermuted),
        CheckName::Weights,
        &["blk.0.attn_q.weight", "is off by"],
    );
}

#[test]
fn a_wrong_rotary_base_is_refused() {
    // The true one is 100,000; a converter that misses it falls back on 10,000.
    for base in [1e4, 1e6] {
        assert_refused(
            &SMALL.with_rotary_base(base),
            CheckName::Conversion,
            &["times the limit", "rounding does not explain"],
        );
    }
}

#[test]
fn swapped_experts_are_refused() {
    let home = Home::with(&Tiny::granite(), "");
    let verdict = Subject::new(home.path("model")).with_swapped_experts();
    assert_refused(&verdict, CheckName::Weights, &["expert 2 in `blk.1.ffn_gate_exps.weight`"]);
}

#[test]
fn one_nan_is_refused_even_where_no_text_would_meet_it() {
    let engine = SMALL.compile(&SMALL.checkpoint, Format::Q8_0);
    let path = engine.path().join(GGUF);
    let tensor = Gguf::open(&path).unwrap().tensor("token_embd.weight").unwrap();
    // The scale of the last block.
    let at = tensor.offset + tensor.storage.bytes(tensor.weights - 32) as u64;
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(&half::f16::NAN.to_le_bytes(), at)
        .unwrap();
    let verdict = SMALL.judge(&SMALL.checkpoint, &engine, Format::Q8_0);
    assert_refused(&verdict, CheckName::Weights, &["row 49151 of `token_embd.weight` holds NaN"]);
}

#[test]
fn a_zeroed_tensor_is_refused() {
    let zeroed = SMALL.bent(|role, first, out| {
        SMALL.checkpoint.read(role, first, out)?;
        if role == (Role::Weight { layer: 15, part: Part::Output }) {
            out.fill(0.0);
        }
        Ok(())
    });
    assert_refused(
        &SMALL.judge_converter(&zeroed),
        CheckName::Weights,
        &["`blk.15.attn_output.weight` is off by 1 "],
    );
}

#[test]
fn a_fault_in_the_reader_that_both_sides_share_is_refused() {
    let misread = SMALL.bent(|role, first, out| {
        let role = match role {
            Role::Weight { layer, part: Part::Gate } => Role::Weight { layer, part: Part::Up },
            Role::Weight { layer, part: Part::Up } => Role::Weight { layer, part: Part::Gate },
            other => other,
        };
        SMALL.checkpoint.read(role, first, out)
    });
    let verdict = SMALL.judge(&misread, &SMALL.compile(&misread, Format::Q8_0), Format::Q8_0);
    assert_refused(&verdict, CheckName::Perplexity, &["the limit of 200", "damaged or misread"]);
}

#[test]
fn logits_that_overflow_fail_the_build() {
    let mut model = Tiny::llama();
    model.tensor("model.layers.0.self_attn.v_proj.weight").iter_mut().for_each(|weight| *weight *= 400_000.0);
    let home = Home::with(&model, "quantization: {weights: float32, kv_cache: float16}");
    home.build().fails(1, &["the engine gives NaN or infinite logits", "`kv_cache: float32`"]);
    home.spec("tiny.yaml", "quantization: {weights: float32, kv_cache: float32}");
    home.build().ok();
}

#[test]
fn each_limit_of_a_spec_can_refuse_and_says_by_how_much() {
    let cases: &[(&str, &str, &[&str])] = &[
        ("max_kl: 1e-9", "kl", &["times the limit of 1.0e-9", "`validate.max_kl`", "more bits"]),
        ("max_kl_p99: 1e-9", "kl_p99", &["99th percentile", "`validate.max_kl_p99`"]),
        ("min_top1: 1", "top1", &["below the minimum of 1", "`validate.min_top1`"]),
        ("max_perplexity: 2", "perplexity", &["times the limit of 2", "`validate.max_perplexity`"]),
        ("min_tokens_per_second: 1e12", "speed", &["`validate.min_tokens_per_second`"]),
        ("prompts: [{chat: Hi, contains: Paris}]", "prompt", &["lacks \"Paris\""]),
    ];
    let home = Home::with(&Tiny::llama(), "");
    for (limit, name, words) in cases {
        home.spec("tiny.yaml", &format!("validate: {{{limit}}}"));
        home.build().fails(1, words);
        let report = read_json(home.path("out/report.json"));
        assert_eq!([&report["passed"], &check(&report, name)["passed"]], [false; 2]);
        assert_eq!(names(home.path("out")), ["report.json"]);
    }
}

#[test]
fn a_model_that_says_nothing_is_refused_unless_the_check_is_skipped() {
    let home = Home::with(&parrot::saying(""), "");
    home.build().fails(1, &["generation: with the float16 KV cache, the reply is \"\""]);
    home.spec("tiny.yaml", "validate: {skip: [generation]}");
    let report = home.build().json();
    assert_eq!([&check(&report, "generation")["ran"], &check(&report, "kl")["ran"]], ["skipped", "runtime"]);
}

#[test]
fn the_users_text_prompts_and_cache_type_are_what_is_gated() {
    let prompts = "[{chat: Hello, contains: 'HI!'}, {prompt: '1', contains: END}]";
    let home = Home::with_parrot(&format!(
        "quantization: {{kv_cache: int8}}\nvalidate: {{file: own.txt, prompts: {prompts}}}"
    ));
    home.write("jobs/own.txt", "z".repeat(99));
    let report = home.build().json();
    assert_eq!(report["tokens"], 100);
    assert_has(&report["checks"], &["int8 KV cache", r#"contains \"HI!\""#, r#"contains \"END\""#]);
}

#[test]
fn a_refused_engine_is_no_release_and_the_old_one_serves_on() {
    let home = Home::with_parrot("");
    let daemon = home.daemon();
    let release = daemon.ready("tiny")["release"].take();
    for precision in ["float16", "int8"] {
        home.spec("tiny.yaml", &format!("quantization: {precision}\nvalidate: {{max_perplexity: 2}}"));
        daemon.wait("tiny").fails(1, &["the gate refused the engine"]);
        assert_eq!(daemon.cli(&["report", "tiny", "--latest", "--json"]).json()["passed"], false);
        assert_eq!(daemon.status("tiny")["release"], release);
        assert_eq!(daemon.chat("tiny").ok()["system_fingerprint"], release);
    }
    home.spec("new.yaml", "validate: {max_perplexity: 2}");
    daemon.wait("new").fails(1, &["perplexity"]);
    daemon.chat("new").refused(424, &["its job is failed"]);
}
