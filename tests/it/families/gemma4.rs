//! Gemma 4 in each of its published shapes.

use std::sync::atomic::{AtomicUsize, Ordering};

use enginery_model::text::TextProcessor;
use enginery_model::{Activation, Op, RopeScaling};
use enginery_reference::{Matrix, Stream};

use super::*;
use crate::compile::runtime_logits;

const FLOAT32: &str = "quantization: {weights: float32, kv_cache: float32}";

fn gemma(shape: &str) -> Case {
    Case::new(&format!("family_gemma/{shape}"), "")
}

#[test]
fn the_dense_shapes_are_served_as_in_transformers() {
    assert_served_as_in_transformers(&gemma("31b"));
    assert_served_as_in_transformers(&gemma("12b"));
}

#[test]
fn per_layer_inputs_and_shared_keys_are_served_as_in_transformers() {
    assert_served_as_in_transformers(&gemma("e2b"));
}

#[test]
fn experts_beside_the_mlp_are_served_as_in_transformers() {
    assert_served_as_in_transformers(&gemma("26b-a4b"));
}

#[test]
fn adapters_and_a_config_as_transformers_saves_it_agree() {
    for shape in ["lora", "soft-prompt", "everything"] {
        let case = gemma(shape);
        case.spec(FLOAT32);
        assert_agrees(&case);
    }
}

/// Models with GELU get a wider tolerance, because ggml looks it up in a table of float16. This one has every feature,
/// but gates so large that ggml computes them without the table. It must meet the tolerance of all other models.
#[test]
fn only_the_gelu_table_keeps_the_engine_from_transformers() {
    let case = gemma("beyond-gelu-table");
    case.spec(FLOAT32);
    case.home.build().ok();
    let logits = runtime_logits(&case.home.path("out/model.gguf"), &ids(&case.expected["ids"]));
    let distance = distance(&logits, &case.expected);
    assert!(distance < 1e-4, "the engine is off by {distance}");
}

#[test]
fn experts_may_have_tensors_of_their_own() {
    let case = gemma("26b-a4b");
    case.edit_tensors("model/model.safetensors", |tensors| {
        let stacked: Vec<String> =
            tensors.keys().filter(|name| name.contains(".experts.")).cloned().collect();
        for name in stacked {
            let (dtype, shape, bytes) = tensors.remove(&name).unwrap();
            let (prefix, tensor) = name.rsplit_once('.').unwrap();
            let modules: &[&str] = if tensor == "down_proj" { &["down"] } else { &["gate", "up"] };
            for (index, part) in bytes.chunks(bytes.len() / shape[0] / modules.len()).enumerate() {
                let (expert, module) = (index / modules.len(), modules[index % modules.len()]);
                let part = (dtype, vec![shape[1] / modules.len(), shape[2]], part.to_vec());
                tensors.insert(format!("{prefix}.{expert}.{module}_proj.weight"), part);
            }
        }
    });
    let logits = logits(&golden::open(&case), &ids(&case.expected["ids"]));
    assert!(distance(&logits, &case.expected) < 1e-4);
}

#[test]
fn the_shape_with_every_feature_passes_in_every_precision() {
    let case = gemma("everything");
    assert_passes_in_every_precision(&case);
    gated_kl(&case, "{kv_cache: int8}");
}

#[test]
fn the_shape_with_every_feature_calibrates() {
    assert_calibrates(&gemma("everything"));
}

#[test]
fn the_sensitivity_analysis_predicts_what_rounding_the_table_costs() {
    let case = gemma("e2b");
    // There is room for float16 in all other tensors, so the engine's KL is that of the table.
    let rules = "[{match: per_layer_token_embd, weights: q4_0}]";
    let rest = "weights: auto, method: rtn, max_size: 1GiB, calibration: {tokens: 512}";
    case.spec(&format!("quantization: {{rules: {rules}, {rest}}}"));
    let report = case.home.build().json();
    let tensors = list(&report["quantization"]["tensors"]);
    let table = tensors.iter().find(|tensor| tensor["name"] == "per_layer_token_embd.weight").unwrap();
    let ratio = table["kl"].as_f64().unwrap() / report["kl_mean"].as_f64().unwrap();
    assert!((0.5..2.0).contains(&ratio), "{ratio}");
}

#[test]
fn a_reply_ends_with_its_turn_even_if_no_config_says_so() {
    let case = gemma("12b");
    case.home.write("model/generation_config.json", "{}");
    let text = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None).unwrap();
    let ends_reply = |token| text.generation.end_tokens.contains(&text.tokenizer.id(token).unwrap());
    assert_eq!(["<turn|>", "<eos>", "<channel|>"].map(ends_reply), [true, true, false]);
}

#[test]
fn a_tuned_model_is_measured_and_calibrated_with_the_bos_that_its_prompts_lack() {
    let case = gemma("12b");
    let text = TextProcessor::load(&Files::in_folder(&case.home.path("model")).unwrap(), None).unwrap();
    let bos = text.tokenizer.id("<bos>").unwrap();
    let prompt = text.tokenizer.encode_prompt("The town lies by the river, and has a mill.").unwrap();
    assert_ne!(prompt[0], bos);
    let windows = text.tokenizer.windows(&[&[bos], &prompt[..]].concat(), 4);
    assert!(windows.len() > 1 && windows.iter().all(|window| window[0] == bos && window[1] != bos));
}

#[test]
fn miswritten_tensors_are_refused() {
    let case = gemma("everything");
    for part in [Part::LayerScale, Part::ExpertScales, Part::RouterNorm] {
        assert_refused_by(&judge_miswritten(&case, part, |values| values.fill(1.0)), CheckName::Weights);
    }
    assert_refused_by(
        &judge_miswritten(&case, Part::EmbeddingProjection, <[f32]>::reverse),
        CheckName::Weights,
    );

    let subject = Subject::new(case.home.path("model"));
    let with_layers_shifted = subject.bent(|role, first_row, out| {
        subject.checkpoint.read(role, first_row, out)?;
        if role == Role::PerLayerEmbedding {
            out.chunks_mut(5 * 32).for_each(|row| row.rotate_left(32));
        }
        Ok(())
    });
    assert_refused_by(&subject.judge_converter(&with_layers_shifted), CheckName::Weights);
}

/// Random weights give nearly flat predictions, which few faults move. A trained model is far surer of its next token.
fn with_confident_predictions() -> Case {
    let case = gemma("everything");
    case.edit_tensors("model/model.safetensors", |tensors| {
        let (_, _, bytes) = tensors.get_mut("model.norm.weight").unwrap();
        for weight in bytes.as_chunks_mut::<4>().0 {
            *weight = (4.0 * f32::from_le_bytes(*weight)).to_le_bytes();
        }
    });
    case
}

fn turn_all_pairs(model: &mut Description) {
    model.rope.as_mut().unwrap().scaling = RopeScaling::Proportional { turning_pairs: 32, factor: 2.0 };
}

#[test]
fn wrong_rotations_are_found_in_the_settings_and_in_the_predictions() {
    let case = with_confident_predictions();
    assert_refused_by(&judge_misdescribed(&case, turn_all_pairs), CheckName::Conversion);

    let subject = Subject::new(case.home.path("model"));
    let mut faulty = subject.bent(|role, first_row, out| subject.checkpoint.read(role, first_row, out));
    turn_all_pairs(&mut faulty.model);
    let engine = subject.compile(&faulty, Format::Q8_0);
    let verdict = subject.judge_skipping(&subject.checkpoint, &engine, Format::Q8_0, &[]);
    crate::gate::assert_refused(&verdict, CheckName::Settings, &["the rotary frequency 12 is divided by 2"]);
}

/// No key of a GGUF says how these ops are computed, so the fault is planted in the model that the gate is given.
#[test]
fn a_runtime_that_computes_an_op_otherwise_than_the_model_is_refused() {
    let case = with_confident_predictions();
    let subject = Subject::new(case.home.path("model"));
    let engine = subject.compile(&subject.checkpoint, Format::Q8_0);
    let without_fault = subject.judge(&subject.checkpoint, &engine, Format::Q8_0);
    assert!(without_fault.failures().all(|check| check.name != CheckName::Conversion));

    let faults: [fn(&mut Op); 4] = [
        |op| match op {
            Op::Attention(attention) if attention.kv_source == Some(1) => attention.kv_source = Some(0),
            _ => (),
        },
        |op| {
            if let Op::Attention(attention) = op {
                attention.normalizes_values = false;
            }
        },
        |op| {
            if let Op::PerLayerInput(input) = op {
                input.activation = Activation::Silu;
            }
        },
        |op| {
            if let Op::ParallelMoe(parallel) = op {
                parallel.moe.used = 1;
            }
        },
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        println!("fault {index}");
        let mut other = subject.bent(|role, first_row, out| subject.checkpoint.read(role, first_row, out));
        other
            .model
            .layers
            .iter_mut()
            .flat_map(|layer| &mut layer.blocks)
            .for_each(|block| fault(&mut block.op));
        // The gate would otherwise reuse the results of the last reference.
        std::fs::remove_dir_all(engine.path().join("cache")).ok();
        assert_refused_by(&subject.judge(&other, &engine, Format::Q8_0), CheckName::Conversion);
    }
}

#[test]
fn settings_that_llama_cpp_would_compute_otherwise_are_refused_by_name() {
    let case = gemma("e2b");
    let yarn =
        "{sliding_attention: {rope_type: default, rope_theta: 1000}, full_attention: {rope_type: yarn}}";
    for (key, value, cause) in [
        ("num_kv_shared_layers", "1", "the runtime shares keys and values only from"),
        ("num_kv_shared_layers", "5", "`num_kv_shared_layers` must be a whole number from 0 to 4"),
        ("use_bidirectional_attention", "all", "`use_bidirectional_attention` is \"all\""),
        ("vocab_size_per_layer_input", "512", "the runtime would compute with 544"),
        ("num_hidden_layers", "1", "no layer has the sliding window"),
        ("per_layer_config", "{\"2\": {skip: [mlp]}}", "`per_layer_config` must be an object"),
        ("per_layer_config", "{\"2\": {head_dim: 64}}", "gives layers of one type different sizes"),
        ("rope_parameters", yarn, "`rope_parameters.full_attention.rope_type` must be proportional"),
        ("rope_theta", "1000", "`rope_theta` has no effect"),
    ] {
        case.spec(&format!("model: {{overrides: {{{key}: {value}}}}}"));
        case.assert_plan_fails(&[cause]);
    }
}

#[test]
fn adapters_that_llama_cpp_cannot_apply_to_per_layer_inputs_are_refused() {
    let case = gemma("lora");
    let unmerged = "model: {path: ../model}\nserve: {adapters: {tuned: {path: ../adapter}}}";
    case.home.write("jobs/tiny.yaml", unmerged);
    case.assert_plan_fails(&["`model.per_layer_model_projection.weight` cannot stay unmerged"]);

    let soft_prompt = cases_folder().join("family_gemma/soft-prompt/adapter");
    let spec = format!("model: {{path: ../model, prompt_tuning: {{path: {}}}}}", soft_prompt.display());
    case.home.write("jobs/tiny.yaml", spec);
    case.assert_plan_fails(&["looks up a token's id, which a soft prompt lacks"]);
}

/// The streams that enter each block, and last the one that leaves the model.
fn streams(weights: &dyn Weights, first_input: Matrix, windows: &[&[u32]]) -> Vec<Stream> {
    let mut streams = vec![Stream::new(first_input)];
    for block in weights.description().blocks() {
        let input = streams[streams.len() - 1].clone();
        streams.push(Reference::new(weights).block(block, input, windows).unwrap());
    }
    streams
}

#[test]
fn the_reference_holds_one_row_of_the_table_and_the_keys_of_two_layers() {
    let case = gemma("e2b");
    let subject = Subject::new(case.home.path("model"));
    let largest_read = AtomicUsize::new(0);
    let watched = subject.bent(|role, first_row, out| {
        if role == Role::PerLayerEmbedding {
            largest_read.fetch_max(out.len(), Ordering::Relaxed);
        }
        subject.checkpoint.read(role, first_row, out)
    });
    let windows: &[&[u32]] = &[&Vec::from_iter(5..105)];
    let streams = streams(&watched, Reference::new(&watched).embed(windows).unwrap(), windows);
    assert_eq!(largest_read.load(Ordering::Relaxed), 5 * 32);
    assert_eq!(streams.iter().map(|stream| stream.shared.len()).max(), Some(4));
}

/// Unlike a test of single blocks, this fails if the layers that share keys and values give them no gradient.
#[test]
fn the_backward_pass_gives_the_slope_of_the_whole_model() {
    let case = gemma("everything");
    let checkpoint = golden::open(&case);
    let reference = Reference::new(&checkpoint);
    let windows: &[&[u32]] = &[&Vec::from_iter(5..55), &[7, 8, 9]];
    let x = reference.embed(windows).unwrap();
    let values = (0..x.values.len()).map(|at| (at * at % 101 % 7) as f32 - 3.0).collect();
    let direction = Matrix { values, columns: x.columns };

    let mut gradient = Stream::new(direction.clone());
    let blocks: Vec<_> =
        checkpoint.description().blocks().zip(streams(&checkpoint, x.clone(), windows)).collect();
    for (block, input) in blocks.into_iter().rev() {
        gradient = reference.block_backward(block, &input, windows, gradient, &mut |_, _| Ok(())).unwrap();
    }
    assert!(gradient.shared.is_empty());

    let dot =
        |a: &Matrix, b: &Matrix| a.values.iter().zip(&b.values).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let gradient = gradient.hidden;
    // The step is so small that no token goes to another expert.
    let step = 1e-4 * (dot(&x, &x) / dot(&gradient, &gradient)).sqrt();
    let [above, below] = [step, -step].map(|step| {
        let moved = gradient.clone().scaled(step).plus(&x);
        dot(&streams(&checkpoint, moved, windows).pop().unwrap().hidden, &direction)
    });
    let ratio = (above - below) / (2.0 * step) / dot(&gradient, &gradient);
    assert!((ratio - 1.0).abs() < 0.003, "{ratio}");
}
