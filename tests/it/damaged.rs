//! A ready GGUF is refused for damage that needs no reference to be seen, and not for the zeros of a sound model.

use std::fs;
use std::ops::Range;

use enginery_compiler::Format;
use enginery_runtime::ggml::Gguf;

use crate::context::set_key;
use crate::gate::{SMALL, Subject};
use crate::support::*;

const FILE: &str = "ready/model.gguf";
const SPEC: &str = "model: ../ready/model.gguf\nvalidate: {tokens: 16, skip: [generation, speed]}";

/// A machine whose job is a ready GGUF, which a test may damage.
struct Ready {
    home: Home,
    sound: Vec<u8>,
    tensors: Gguf,
}

impl Ready {
    fn new(home: Home, subject: &Subject, format: Format) -> Self {
        let engine = subject.compile(&subject.checkpoint, format);
        let sound = fs::read(engine.path().join("model.gguf")).unwrap();
        home.write(FILE, &sound);
        home.write("jobs/tiny.yaml", SPEC);
        Self { tensors: Gguf::open(&home.path(FILE)).unwrap(), home, sound }
    }

    fn tiny(model: &Tiny, format: Format) -> Self {
        let home = Home::with(model, "");
        let subject = Subject::new(home.path("model"));
        Self::new(home, &subject, format)
    }

    fn place(&self, name: &str) -> Range<usize> {
        let tensor = self.tensors.tensor(name).unwrap();
        tensor.offset as usize..tensor.offset as usize + tensor.storage.bytes(tensor.weights)
    }

    #[track_caller]
    fn assert_refused(&self, damage: impl FnOnce(&mut [u8]), words: &[&str]) {
        let mut bytes = self.sound.clone();
        damage(&mut bytes);
        self.home.write(FILE, bytes);
        self.home.build().fails(1, &[&["the gate refused the engine: weights: "], words].concat());
    }
}

fn wide() -> Tiny {
    Tiny::with(json!({ "hidden_size": 256, "intermediate_size": 512 }))
}

#[test]
fn zeros_in_the_middle_of_a_real_q8_0_are_refused_with_every_tensor_named() {
    let ready = Ready::new(Home::new(), &SMALL, Format::Q8_0);
    let hole = ready.sound.len() / 2..ready.sound.len() / 2 + (8 << 20);
    let is_hit = |name: &&str| ready.place(name).start < hole.end && hole.start < ready.place(name).end;
    let hit: Vec<&str> = ready.tensors.tensors().map(|(name, _)| name).filter(is_hit).collect();
    assert!(hit.len() >= 18, "{hit:?}");
    ready.assert_refused(|bytes| bytes[hole.clone()].fill(0), &hit);
}

#[test]
fn a_small_hole_or_fill_is_refused_in_every_type() {
    for format in [Format::F32, Format::F16, Format::Q8_0, Format::Q4K, Format::Q4_0] {
        let ready = Ready::tiny(&wide(), format);
        for (name, byte) in [
            ("blk.1.ffn_down.weight", 0),
            ("token_embd.weight", 0),
            ("blk.0.attn_q.weight", 0x11),
            ("blk.0.attn_q.weight", 0xff),
        ] {
            let start = ready.place(name).start + 5000;
            ready.assert_refused(|bytes| bytes[start..start + 4096].fill(byte), &[name]);
        }
    }
}

#[test]
fn blank_rows_norms_and_experts_and_copied_matrices_are_refused() {
    let ready = Ready::tiny(&wide(), Format::Q8_0);
    let row = 256 / 32 * 34;
    let rows = |name: &str, rows: Range<usize>| {
        let start = ready.place(name).start;
        move |bytes: &mut [u8]| bytes[start + rows.start * row..start + rows.end * row].fill(0)
    };
    ready.assert_refused(
        rows("blk.0.ffn_up.weight", 40..48),
        &["`blk.0.ffn_up.weight` has only zeros in rows 40 to 47"],
    );
    ready.assert_refused(
        rows("token_embd.weight", 100..200),
        &["`token_embd.weight` has only zeros in rows 100 to 199"],
    );
    for name in ["blk.1.attn_norm.weight", "blk.1.attn_v.weight"] {
        ready.assert_refused(|bytes| bytes[ready.place(name)].fill(0), &[&format!("`{name}` is all zeros")]);
    }
    let (gate, up) = (ready.place("blk.0.ffn_gate.weight"), ready.place("blk.0.ffn_up.weight"));
    ready
        .assert_refused(|bytes| bytes.copy_within(gate, up.start), &["is a copy of `blk.0.ffn_gate.weight`"]);

    let model = Tiny::granite();
    let ready = Ready::tiny(&model, Format::Q8_0);
    let experts = ready.place("blk.1.ffn_down_exps.weight");
    let size = experts.len() / model.config["num_local_experts"].as_u64().unwrap() as usize;
    let second = experts.start + size..experts.start + 2 * size;
    ready.assert_refused(
        |bytes| bytes[second].fill(0),
        &["`blk.1.ffn_down_exps.weight` has only zeros in rows"],
    );
}

#[test]
fn a_hole_in_one_part_of_a_split_gguf_is_refused() {
    let (case, part) = (Case::new("ready/olmo", ""), "model/parts/split-00002-of-00003.gguf");
    let mut bytes = fs::read(case.home.path(part)).unwrap();
    bytes[8192..12_288].fill(0);
    case.home.write(part, bytes);
    case.home.write("jobs/tiny.yaml", format!("model: ../{part}"));
    case.home.build().fails(1, &["weights: `blk.", "zeros"]);
}

#[test]
fn padding_unused_tokens_and_dead_neurons_pass() {
    let mut model = wide();
    let tokens = model.config["vocab_size"].as_u64().unwrap() as usize;
    let mut blank =
        |name: &str, rows: Range<usize>| model.tensor(name)[rows.start * 256..rows.end * 256].fill(0.0);
    blank("model.embed_tokens.weight", tokens - 16..tokens);
    blank("model.embed_tokens.weight", 177..188);
    for part in ["gate", "up"] {
        blank(&format!("model.layers.0.mlp.{part}_proj.weight"), 384..512);
    }
    // A third of the neurons are dead, some of them side by side.
    for neuron in (0..512).filter(|neuron| neuron * neuron % 31 < 10) {
        blank("model.layers.1.mlp.up_proj.weight", neuron..neuron + 1);
    }
    blank("model.layers.1.self_attn.o_proj.weight", 7..8);
    for row in model.tensor("model.layers.0.mlp.down_proj.weight").chunks_mut(512) {
        row[384..].fill(0.0);
    }
    for format in [Format::F32, Format::F16, Format::Q8_0, Format::Q4K] {
        assert_eq!(check(&Ready::tiny(&model, format).home.build().json(), "weights")["passed"], true);
    }
}

#[test]
fn a_blank_matrix_passes_if_the_reference_has_it_too() {
    let mut model = Tiny::llama();
    model.tensor("model.layers.1.self_attn.o_proj.weight").fill(0.0);
    let home = Ready::tiny(&model, Format::Q8_0).home;
    home.build().fails(1, &["`blk.1.attn_output.weight` is all zeros", "`validate.reference`"]);
    home.write("jobs/tiny.yaml", SPEC.replace("tokens: 16", "tokens: 256, reference: {path: ../model}"));
    home.build().ok();
}

#[test]
fn a_header_that_no_sound_model_has_fails_the_plan() {
    const GGUF: &str = "model/whole.gguf";
    let fresh = || {
        let case = Case::new("ready/llama", "");
        case.home.write("jobs/tiny.yaml", "model: ../model/whole.gguf");
        case
    };
    for (key, value, words) in [
        ("llama.attention.layer_norm_rms_epsilon", f32::NAN.to_le_bytes(), "is NaN or infinite"),
        ("llama.attention.layer_norm_rms_epsilon", 1f32.to_le_bytes(), "is 1.0, not from 0 to 0.1"),
        ("llama.attention.head_count_kv", 3u32.to_le_bytes(), "does not divide 4 heads"),
    ] {
        let case = fresh();
        set_key(&case, GGUF, key, value);
        case.assert_plan_fails(&[key, words]);
    }
    let case = fresh();
    let sound = fs::read(case.home.path(GGUF)).unwrap();
    let name = b"blk.1.ffn_up.weight";
    let start = sound.windows(name.len()).position(|bytes| bytes == name).unwrap();
    let mut bytes = sound.clone();
    bytes[start + 4] = b'0';
    case.home.write(GGUF, bytes);
    case.assert_plan_fails(&["two tensors named `blk.0.ffn_up.weight`"]);
    // The offset follows the name, the two dimensions with their count, and the type.
    let (mut bytes, offset) = (sound, start + name.len() + 4 + 16 + 4);
    bytes[offset..offset + 8].fill(0);
    case.home.write(GGUF, bytes);
    case.assert_plan_fails(&["the data of `blk.1.ffn_up.weight` does not follow"]);
}
