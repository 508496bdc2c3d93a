//! Checkpoints of four-bit floats: NVFP4 and MXFP4.

use enginery_model::Weights;
use enginery_reference::{FakeQuantization, QuantizerEffect, Reference};
use enginery_runtime::ggml::Gguf;

use crate::golden::assert_agrees;
use crate::quantized::second_rounding;
use crate::reference::{logits, open};
use crate::support::*;

const WEIGHTS: &str = "model/model.safetensors";
const MODULE: &str = "model.layers.1.mlp.down_proj";
/// Random weights are too sensitive for inputs of four bits.
const WEIGHTS_ONLY: &str = "validate: {skip: [activations, generation, top1]}";

fn largest_distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn every_form_of_fp4_agrees_with_its_unpacked_weights_in_transformers() {
    Case::each("fp4", &format!("quantization: float32\n{WEIGHTS_ONLY}"), assert_agrees);
}

#[test]
fn mxfp4_is_kept_and_the_plan_says_that_nvfp4_is_not() {
    for (name, most) in [("ct-mxfp4", 0.0), ("modelopt-nvfp4-with-its-own-config", 0.005)] {
        let case = Case::new(&format!("fp4/{name}"), "");
        let plan = case.plan();
        assert_eq!(plan["precision"]["weights"], case.expected["stored"]);
        assert_eq!(plan["warnings"].to_string().contains("rounded a second time"), most > 0.0, "{plan}");
        let error = second_rounding(&case);
        assert!(error <= most, "{name}: {error}");
    }
}

#[test]
fn mxfp4_stays_as_it_is_while_the_other_tensors_are_rounded() {
    let case = Case::new("fp4/ct-mxfp4", "");
    let build = |quantization: &str| {
        case.spec(&format!("quantization: {quantization}\n{WEIGHTS_ONLY}"));
        assert!(!case.plan()["warnings"].to_string().contains("second time"), "{quantization}");
        case.home.build().ok();
        let file = Gguf::open(&case.home.path("out/model.gguf")).unwrap();
        let name = "blk.1.ffn_up.weight";
        let embedding_bits = file.tensor("token_embd.weight").unwrap().storage.significant_bits();
        (file.read_bytes(name, 0, file.tensor(name).unwrap().weights).unwrap(), embedding_bits)
    };
    let (stored, embedding_bits) = build("{}");
    assert_eq!(embedding_bits, 24);
    for quantization in [
        "int8",
        "{weights: int4, calibration: {tokens: 256}}",
        "{weights: auto, max_size: 300000, calibration: {tokens: 256}}",
    ] {
        let (bytes, embedding_bits) = build(quantization);
        assert!(bytes == stored && embedding_bits < 24, "{quantization}");
    }
}

#[test]
fn the_reference_rounds_inputs_to_fp4_as_compressed_tensors_does() {
    for name in ["ct-nvfp4", "modelopt-nvfp4", "ct-mxfp4"] {
        let case = Case::new(&format!("fp4/{name}"), "");
        let expected = &case.expected["with_rounded_inputs"];
        let tokens = ids(&expected["ids"]);
        let theirs: Vec<f32> = serde_json::from_value(expected["logits"].clone()).unwrap();

        let checkpoint = open(&case.home.path("model"));
        let quantizers = checkpoint.quantizers().unwrap();
        let rounding = FakeQuantization::new(&checkpoint, quantizers, QuantizerEffect::Rounding).unwrap();
        let reference = Reference::probed(&checkpoint, &rounding);
        let ours = reference.logits(&reference.states(&[&tokens], &mut |_| ()).unwrap()[0]).unwrap();
        assert!(largest_distance(&logits(&checkpoint, &tokens), &theirs) > 0.1, "{name}");
        assert!(largest_distance(&ours, &theirs) < 1e-3, "{name}");
    }
}

#[test]
fn a_missing_or_damaged_scale_of_fp4_is_refused_by_name() {
    let case = Case::new("fp4/modelopt-nvfp4", "");
    case.edit_tensors(WEIGHTS, |tensors| drop(tensors.remove(&format!("{MODULE}.weight_scale_2"))));
    case.assert_plan_fails(&["down_proj.weight_scale_2"]);

    // The highest exponent stands for NaN.
    let case = Case::new("fp4/ct-mxfp4", "");
    case.edit_tensors(WEIGHTS, |tensors| {
        tensors.get_mut(&format!("{MODULE}.weight_scale")).unwrap().2[7] = 255
    });
    case.home.build().fails(1, &[MODULE, "NaN"]);
}
