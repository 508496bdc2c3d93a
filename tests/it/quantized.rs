//! Checkpoints that are already quantized.

use std::fs;

use enginery_runtime::ggml::Gguf;
use half::f16;

use crate::support::*;

const WEIGHTS: &str = "model/model.safetensors";
const EXPERT: &str = "model.layers.1.block_sparse_moe.experts.3.w2";

/// The largest distance of a layer's weights from those of a float32 engine.
pub fn second_rounding(case: &Case) -> f32 {
    let weights = |out: &str| {
        case.home.run(&["build", "jobs/tiny.yaml", "--out", out]).ok();
        let file = Gguf::open(&case.home.path(out).join("model.gguf")).unwrap();
        let layers =
            file.tensors().filter(|(name, _)| name.starts_with("blk.")).flat_map(|(name, tensor)| {
                let mut values = vec![0.0; tensor.weights];
                file.read(name, 0, &mut values).unwrap();
                values
            });
        layers.collect::<Vec<f32>>()
    };
    let stored = weights("out");
    case.spec("quantization: float32");
    stored.iter().zip(weights("exact")).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn the_stored_integers_are_kept_where_a_type_holds_them_and_the_plan_says_where_not() {
    for group in ["quantized", "ammo"] {
        Case::each(group, "", |case| {
            let (plan, error, is_kept) = (case.plan(), second_rounding(case), case.expected["kept"] == true);
            assert_eq!(plan["precision"]["weights"], case.expected["stored"]);
            assert_eq!(plan["warnings"].to_string().contains("rounded a second time"), !is_kept, "{plan}");
            // q4_1 has its offset in float16. A step of these weights is about 0.04.
            let most = if case.expected["stored"] == "q4_1" {
                0.0003
            } else if is_kept {
                0.0
            } else {
                0.005
            };
            assert!(error <= most, "{error}");
        });
    }
}

#[test]
fn a_precision_takes_the_type_that_holds_the_integers_and_a_named_type_is_obeyed() {
    for (asked, weights) in [("int4", "q4_1"), ("int5", "q5_0"), ("int8", "q8_0")] {
        let case = Case::new("quantized/awq", &format!("quantization: {asked}"));
        assert_eq!(case.plan()["precision"]["weights"], weights);
        case.home.build().ok();
        let file = Gguf::open(&case.home.path("out/model.gguf")).unwrap();
        assert!(file.tensor("token_embd.weight").unwrap().storage.significant_bits() <= 8);
        assert!(second_rounding(&case) <= if asked == "int4" { 0.0003 } else { 0.0 });
    }
    let plan = Case::new("quantized/awq", "quantization: q4_0").plan();
    assert_has(&plan["warnings"], &["14 quantized tensors are rounded a second time, to q4_0"]);
}

#[test]
fn both_gptq_formats_give_one_file_and_a_wrong_label_is_refused() {
    let [first, second] = ["v1", "v2"].map(|version| Case::new(&format!("quantized/gptq-{version}"), ""));
    let gguf = |case: &Case| (case.home.build().ok(), fs::read(case.home.path("out/model.gguf")).unwrap()).1;
    assert!(gguf(&first) == gguf(&second));
    second.home.write("model/config.json", fs::read(first.home.path("model/config.json")).unwrap());
    second.home.build().fails(1, &["`model.layers.0.", "has the zero point 9, not 8"]);
}

#[test]
fn a_mixtral_awq_checkpoint_that_would_give_nan_is_refused_with_the_tensor_named() {
    for (scale, spec) in
        [(f16::NAN, ""), (f16::INFINITY, ""), (f16::INFINITY, "quantization: float32"), (f16::MAX, "")]
    {
        let case = Case::new("quantized/awq-mixtral", spec);
        case.edit_tensors(WEIGHTS, |tensors| {
            tensors.get_mut(&format!("{EXPERT}.scales")).unwrap().2[20..22]
                .copy_from_slice(&scale.to_le_bytes());
        });
        case.home.build().fails(1, &[EXPERT]);
        assert_eq!(names(case.home.path("out")), [""; 0]);
    }
}

#[test]
fn activations_that_overflow_are_refused_with_the_layer_named() {
    let scale_norm = |case: &Case, factor: f32| {
        case.edit_tensors(WEIGHTS, |tensors| {
            let norm = &mut tensors.get_mut("model.layers.1.post_attention_layernorm.weight").unwrap().2;
            norm.as_chunks_mut()
                .0
                .iter_mut()
                .for_each(|bytes| *bytes = (f32::from_le_bytes(*bytes) * factor).to_le_bytes());
        });
    };
    // Every weight is finite. First the float16 scales of ggml's kernels overflow, then float32 itself. Our own kernels
    // have float32 scales.
    let mut case = Case::new("quantized/awq-mixtral", "");
    case.home = case.home.set("ENGINERY_KERNELS", "off");
    scale_norm(&case, 1e4);
    case.home.build().fails(
        1,
        &["finite: the engine gives NaN", "first in `ffn_moe_gate` of layer 1", "`quantization: int5`"],
    );
    scale_norm(&case, 1e20);
    case.home
        .build()
        .fails(1, &["the checkpoint itself gives NaN", "first in the mixture of experts of layer 1"]);
    assert_eq!(names(case.home.path("out")), ["report.json"]);
}

#[test]
fn the_original_can_be_the_reference() {
    let case = Case::new("quantized/awq", "");
    let own = case.home.build().json();
    case.spec("validate: {reference: {path: ../original}}");
    let report = case.home.build().json();
    assert_eq!(
        (&report["engine"], text(&report["reference"])),
        (&own["engine"], &*case.home.path("original").display().to_string())
    );
    assert!(report["kl_mean"].as_f64() > own["kl_mean"].as_f64().map(|own| 20.0 * own), "{report}");
    case.spec("validate: {reference: {path: ../original}, max_kl: 0.001}");
    case.home.build().fails(1, &["kl: mean KL"]);

    Tiny::llama().save(case.home.path("other"));
    case.spec("validate: {reference: {path: ../other}}");
    case.assert_plan_fails(&["`validate.reference` is another model", "vocabulary 288"]);
}

#[test]
fn what_cannot_be_read_faithfully_is_refused() {
    let settings = [
        (json!({ "quant_method": "bitsandbytes" }), "the method `bitsandbytes` is not read"),
        (json!({ "quant_method": "awq", "bits": 4, "version": "gemv" }), "the AWQ version `gemv`"),
        (json!({ "quant_method": "gptq", "bits": 3 }), "the number of bits `3`"),
        (
            json!({ "quant_method": "gptq", "bits": 4 }),
            "`model.layers.0.self_attn.q_proj.qweight` is [128, 16], not [16, 128]",
        ),
        (
            json!({ "quant_method": "compressed-tensors", "transform_config": { "a": 1 } }),
            "`transform_config`",
        ),
        (json!(null), "no config says if it is AWQ or GPTQ"),
    ];
    let case = Case::new("quantized/awq", "");
    for (settings, words) in settings {
        case.edit_json("model/config.json", json!({ "quantization_config": settings }));
        case.assert_plan_fails(&[words]);
    }

    const MODULE: &str = "model.layers.0.mlp.up_proj";
    for (field, words) in [("bias", "is not zero"), ("g_idx", "names the group 1000 of 2")] {
        let case = Case::new("quantized/gptq-v1", "");
        case.edit_tensors(WEIGHTS, |tensors| {
            tensors.get_mut(&format!("{MODULE}.{field}")).unwrap().2[..2].copy_from_slice(&[0xe8, 3])
        });
        case.home.build().fails(1, &[MODULE, words]);
    }
}

#[test]
fn types_that_a_spec_gives_to_a_quantized_checkpoint_show_in_its_head_and_its_limits() {
    let case = Case::new("quantized/awq", "quantization: {lm_head: int8}");
    assert_eq!(
        json!([case.plan()["precision"]["head"], case.plan()["limits"]["max_kl"]]),
        json!(["q8_0", 0.05])
    );
    case.spec("quantization: {rules: [{match: 'blk.*', weights: iq4_nl}]}");
    assert_eq!(case.plan()["limits"]["max_kl"], 0.45);
}
