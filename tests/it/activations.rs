//! Quantized checkpoints that also round their activations or their KV cache.

use std::fs;
use std::process::Command;

use enginery_model::Weights;
use enginery_reference::{FakeQuantization, QuantizerEffect, Reference};
use safetensors::Dtype;

use crate::reference::{logits, open};
use crate::support::*;

const WEIGHTS: &str = "model/model.safetensors";

fn mean_square_distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32
}

/// Sets keys of `quantization_config`, and of its one group.
fn configure(case: &Case, keys: Value, group: Value) {
    let mut config = read_json(case.home.path("model/config.json"));
    let extend = |object: &mut Value, more: Value| {
        object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    };
    extend(&mut config["quantization_config"]["config_groups"]["group_0"], group);
    extend(&mut config["quantization_config"], keys);
    case.home.write("model/config.json", config.to_string());
}

fn add_scale(case: &Case, name: &str, scale: f32) {
    case.edit_tensors(WEIGHTS, |tensors| {
        tensors.insert(name.into(), (Dtype::F32, vec![], scale.to_le_bytes().into()));
    });
}

#[test]
fn the_reference_rounds_as_transformers_does_and_the_gate_refuses_more_than_noise() {
    let case = Case::new("quantized/ct-w8", "");
    let ids = &ids(&case.expected["ids"])[..64];
    let mut command = Command::new(std::env::var("ENGINERY_TEST_MAKER").unwrap());
    command.arg("-B").arg(project("tests/readers/rounding_activations.py"));
    command.args([case.home.path("model"), case.home.path("variants")]).arg(json!(ids).to_string());
    let distances: Value = Ran::of(&mut command, "").ok().lines().last().unwrap().parse().unwrap();

    let plain = logits(&open(&case.home.path("model")), ids);
    for name in distances.as_object().unwrap().keys() {
        let folder = case.home.path("variants").join(name);
        let bytes = fs::read(folder.join("logits.f32")).unwrap();
        let theirs: Vec<f32> = bytes.as_chunks().0.iter().map(|bytes| f32::from_ne_bytes(*bytes)).collect();
        let checkpoint = open(&folder);
        let quantizing =
            FakeQuantization::new(&checkpoint, checkpoint.quantizers().unwrap(), QuantizerEffect::Rounding)
                .unwrap();
        let reference = Reference::probed(&checkpoint, &quantizing);
        let ours = reference.logits(&reference.states(&[ids], &mut |_| ()).unwrap()[0]).unwrap();
        // A last bit can send a value to the next level, and all later positions then round otherwise. Other
        // arithmetic would do that at every position.
        let width = ours.len() / ids.len();
        let is_same = |at: &usize| {
            let row = at * width..(at + 1) * width;
            let effect = mean_square_distance(&plain[row.clone()], &theirs[row.clone()]);
            mean_square_distance(&ours[row.clone()], &theirs[row]) < 1e-3 * effect
        };
        let same = (0..ids.len()).filter(is_same).count();
        let share = mean_square_distance(&ours, &theirs) / mean_square_distance(&plain, &theirs);
        println!("{name}: {same} positions are the same, and {share} of the effect is left");
        assert!(same >= 4 && share < 0.5, "{name}");
    }

    let build = |variant: &str, more: &str| {
        case.spec(&format!("model: {{path: ../variants/{variant}}}\n{more}"));
        case.home.build()
    };
    // The gate has another text, so its figure is only near that of `transformers`.
    for variant in ["int8-per-token", "fp8-cache"] {
        let report = build(variant, "").json();
        let ratio =
            check(&report, "activations")["value"].as_f64().unwrap() / distances[variant].as_f64().unwrap();
        assert!((0.5..2.0).contains(&ratio), "{variant}: {ratio}");
    }
    build("clipped-inputs", "").fails(1, &["activations: ", "clipping", ".input_scale` changes them most"]);
    build("coarse-inputs", "").fails(1, &["activations: ", "rounding", ".input_scale` changes them most"]);
    for target in ["", "target: {runtime: vllm}"] {
        build("clipped-cache", target)
            .fails(1, &["activations: ", "clipping", ".self_attn.", "validate.skip"]);
    }
    // An export that keeps the weights claims no rounded cache, and one for rounded inputs needs a `quantization`.
    build("fp8-cache", "target: {runtime: vllm}").ok();
    assert!(read_json(case.home.path("out/config.json"))["quantization_config"]["kv_cache_scheme"].is_null());
    build("int8-static", "target: {runtime: vllm}").fails(1, &["cannot stay as stored"]);
    let report = build("clipped-cache", "validate: {skip: [activations, generation, top1]}").json();
    assert_eq!(check(&report, "activations")["ran"], "skipped");
}

#[test]
fn what_the_kernels_of_an_fp8_checkpoint_would_clip_is_measured_too() {
    const INPUT: &str = "model.layers.1.mlp.down_proj.input_scale";
    const KEYS: &str = "model.layers.0.self_attn.k_proj.k_scale";
    let case = Case::new("quantized/ct-fp8-tensor", "");
    let set =
        |settings: Value| case.edit_json("model/config.json", json!({ "quantization_config": settings }));
    set(json!({ "quant_method": "fbgemm_fp8", "activation_scale_ub": 0.5 }));
    case.home.build().fails(1, &["clipping", "`activation_scale_ub`"]);

    set(json!({ "quant_method": "modelopt", "quant_algo": "FP8" }));
    for name in [INPUT, KEYS] {
        add_scale(&case, name, 0.001);
        case.home.build().fails(1, &["clipping", name]);
        add_scale(&case, name, 1.0);
    }
    assert_eq!(check(&case.home.build().json(), "activations")["passed"], true);

    add_scale(&case, "model.layers.1.mlp.down_proj.pre_quant_scale", 2.0);
    case.assert_plan_fails(&["down_proj.pre_quant_scale"]);
}

#[test]
fn a_rounding_that_cannot_be_measured_is_refused_by_name() {
    let per_token = json!({ "strategy": "token", "dynamic": true });
    for (keys, group, words) in [
        (
            json!({ "kv_cache_scheme": {} }),
            json!({}),
            "`model.layers.0.self_attn.k_scale`, which `kv_cache_scheme`",
        ),
        (json!({}), json!({ "input_activations": {} }), "q_proj.input_scale`, which `input_activations`"),
        (json!({}), json!({ "input_activations": { "type": "float", "num_bits": 4 } }), "the type `float4`"),
        (json!({}), json!({ "output_activations": { "strategy": "block" } }), "the strategy `block`"),
        (
            json!({}),
            json!({ "input_activations": per_token, "targets": ["LlamaAttention"] }),
            "`LlamaAttention`",
        ),
    ] {
        let case = Case::new("quantized/ct-w8", "");
        configure(&case, keys, group);
        case.assert_plan_fails(&[words]);
    }
}

#[test]
fn a_module_follows_the_group_that_names_it_most_narrowly() {
    let case = Case::new("quantized/ct-w8", "");
    let groups = json!({
        "wide": { "targets": ["Linear"], "weights": { "num_bits": 8 }, "input_activations": { "strategy": "token", "dynamic": true } },
        "narrow": { "targets": ["re:.*mlp"], "weights": { "num_bits": 8 } },
    });
    configure(&case, json!({ "config_groups": groups }), json!({}));
    // The four matrices of attention, in two layers.
    assert_eq!(open(&case.home.path("model")).quantizers().unwrap().len(), 8);
}

/// Multiplies an array of the case's `.npz` files. One that is missing starts as 1.
fn scale_arrays(case: &Case, name: &str, factor: f64) {
    const SCRIPT: &str = "import glob, sys, numpy
folder, name, factor = sys.argv[1:]
for path in glob.glob(folder + '/*.npz'):
    arrays = dict(numpy.load(path))
    arrays[name] = arrays.get(name, numpy.ones(1, 'float32')) * numpy.float32(factor)
    numpy.savez(path, **arrays)";
    let mut command = Command::new(std::env::var("ENGINERY_TEST_MAKER").unwrap());
    command.args(["-c", SCRIPT]).arg(case.home.path("model")).args([name, &factor.to_string()]);
    Ran::of(&mut command, "").ok();
}

#[test]
fn the_scales_in_nvidias_files_are_measured_as_modelopt_applies_them() {
    for name in ["int8-smoothquant", "int8-smoothquant-2-ranks"] {
        let case = Case::new(&format!("ammo/{name}"), "");
        let measured = check(&case.home.build().json(), "activations")["value"].as_f64().unwrap();
        // The gate has another text, so its figure is only near that of ModelOpt.
        let ratio = measured / case.expected["activations_kl"].as_f64().unwrap();
        assert!((0.5..2.0).contains(&ratio), "{name}: {ratio}");
    }
    for scale in ["layers:0:mlp:proj:activation_scaling_factor", "layers:1:attention:kv_cache_scaling_factor"]
    {
        let case = Case::new("ammo/int8-smoothquant", "");
        scale_arrays(&case, &format!("_np:{scale}"), 0.001);
        case.home.build().fails(1, &["activations: ", "clipping", &format!("`{scale}` changes them most")]);
    }
}
