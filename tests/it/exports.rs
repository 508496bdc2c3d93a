//! Engines for the other runtimes, as their makers' own code reads them.

use std::path::{Path, PathBuf};
use std::process::Command;

use enginery_gate::{
    CheckName, ExportFormat, Gate, GateSetup, Limits, ProgressObserver, ReferenceWeights, WeightTransforms,
};
use enginery_model::Weights;
use enginery_runtime::{KvCache, Serving};

use crate::support::*;

mod families;

const TEXT: &str = "engine/gate/text/english.txt";

/// Runs a script of tests/readers, and gives the JSON of its last line.
fn read_with(script: &str, arguments: &[PathBuf]) -> Value {
    let python = std::env::var("ENGINERY_TEST_MAKER").expect("run the tests with scripts/test");
    let mut command = Command::new(python);
    let out = Ran::of(command.arg("-B").arg(project("tests/readers").join(script)).args(arguments), "").ok();
    out.lines().last().unwrap().parse().unwrap()
}

/// Builds the job into a folder of its own.
#[track_caller]
fn build(home: &Home) -> PathBuf {
    let out = home.path(&format!("exports/{}", names(home.path("exports")).len()));
    let report = home.run(&["build", "jobs/tiny.yaml", "--out", out.to_str().unwrap(), "--json"]).json();
    assert_eq!(check(&report, "weights")["ran"], "simulation");
    out
}

#[track_caller]
fn export(case: &Case, spec: &str) -> PathBuf {
    case.spec(spec);
    build(&case.home)
}

fn kl(export: &Path) -> f64 {
    check(&read_json(export.join("report.json")), "kl")["value"].as_f64().unwrap()
}

/// `start` is the spec's model. Each form is the rest of a spec.
pub fn assert_transformers_agrees(home: &Home, (start, original): (&str, PathBuf), forms: &[&str]) {
    let exports = forms.iter().map(|form| {
        let validate =
            format!("{{file: {}, tokens: 256, skip: [generation, top1]}}", project(TEXT).display());
        home.write("jobs/tiny.yaml", format!("{start}\nvalidate: {validate}\n{form}"));
        build(home)
    });
    let exports: Vec<_> = exports.collect();
    let theirs =
        read_with("in_transformers.py", &[&[original, project(TEXT), "256".into()], &exports[..]].concat());
    for ((form, export), theirs) in forms.iter().zip(&exports).zip(list(&theirs)) {
        let (ours, theirs) = (kl(export), theirs["kl_mean"].as_f64().unwrap());
        println!("{form:?}: {ours} in the gate, {theirs} in transformers");
        // An activation that lies between two numbers may go to either, and all that follows with it.
        let slack = if ["smoothquant", "fp8"].iter().any(|word| form.contains(word)) { 0.1 } else { 0.01 };
        assert!((ours - theirs).abs() <= slack * theirs + 1e-6, "{form}");
    }
}

#[test]
fn transformers_gives_the_gate_s_figures_for_every_form_of_vllm() {
    let case = Case::new("wide/llama", "");
    let forms = [
        "quantization: bfloat16",
        "quantization: int4\nparallelism: {tensor: 2}",
        "quantization: {weights: int4, method: awq, symmetric: false, group_size: 64}",
        "quantization: {weights: int4, method: rtn, group_size: 32}\ntarget: {dtype: bfloat16}",
        "quantization: {weights: int8, group_size: -1}",
        "quantization: {method: smoothquant}",
        "quantization: {method: smoothquant, activations: {per_token: false, per_channel: false}}",
        "quantization: fp8",
        "quantization: {weights: fp8, kv_cache: fp8, activations: {per_token: false, per_channel: false}}",
        "quantization: {weights: int4, method: awq}\ntarget: {options: {packing: awq}}",
        "quantization: {weights: int4, method: gptq}\ntarget: {options: {packing: gptq}}",
        "quantization: {weights: int8, method: rtn}\ntarget: {options: {packing: gptq}}",
    ];
    case.home.write("_vllm.yaml", "extends: _spec.yaml\ntarget: {runtime: vllm}\nquantization: {}");
    assert_transformers_agrees(&case.home, ("extends: ../_vllm.yaml", case.home.path("model")), &forms);
}

#[test]
fn matrices_that_share_a_tensor_share_its_one_scale() {
    let case = Case::new("families/phi3", "");
    // With a scale of its own, `up` would come out a tenth too small.
    case.edit_tensors("model/model.safetensors", |all| {
        for (_, (_, _, bytes)) in all.iter_mut().filter(|(name, _)| name.contains("gate_up_proj")) {
            let (half, last) = (bytes.len() / 2, bytes.len() - 4);
            bytes[half - 4..half].copy_from_slice(&1f32.to_le_bytes());
            bytes[last..].copy_from_slice(&1.1f32.to_le_bytes());
        }
    });
    let spec = "quantization: {weights: int8, method: rtn, activations: {per_channel: false}}";
    let out = export(&case, &format!("{spec}\ntarget: {{runtime: vllm}}"));
    case.edit_tensors(out.join("model.safetensors").to_str().unwrap(), |all| {
        let scale = &all["model.layers.0.mlp.gate_up_proj.weight_scale"].2;
        let peak = 127.0 * f32::from_le_bytes(scale[..].try_into().unwrap());
        assert!((peak - 1.1).abs() < 0.02, "{peak}");
    });
}

#[test]
fn a_head_can_stand_apart_from_its_embedding_or_be_quantized() {
    let quantized = "quantization: {weights: int8, lm_head: int8, group_size: 32}";
    let forms = [
        ("wide/tied", "quantization: bfloat16", "", None),
        ("wide/tied", "quantization: bfloat16", "shared_head: false", Some("lm_head.weight")),
        ("families/llama3", quantized, "", Some("lm_head.weight_packed")),
    ];
    for (name, form, options, head) in forms {
        let (case, form) =
            (Case::new(name, ""), format!("{form}\ntarget: {{runtime: vllm, options: {{{options}}}}}"));
        assert_transformers_agrees(&case.home, ("extends: ../_spec.yaml", case.home.path("model")), &[&form]);
        assert_eq!(read_json(case.home.path("exports/0/config.json"))["tie_word_embeddings"], head.is_none());
        case.edit_tensors("exports/0/model.safetensors", |all| {
            assert_eq!(all.keys().map(String::as_str).find(|name| name.starts_with("lm_head")), head)
        });
    }
}

#[test]
fn a_mixtral_in_awq_passes_at_tensor_4() {
    let case = Case::new("wide/mixtral", "");
    let awq = "parallelism: {tensor: 4}\nquantization: {weights: int4, method: awq, group_size: 64}";
    let for_vllm = format!("{awq}\ntarget: {{runtime: vllm, options: {{packing: awq}}}}");
    assert_transformers_agrees(&case.home, ("extends: ../_spec.yaml", case.home.path("model")), &[&for_vllm]);
    let ranks = export(&case, &format!("{awq}\ntarget: {{runtime: tensorrt-llm}}"));
    assert!(ranks.join("rank3.safetensors").exists());
    assert_eq!(read_json(ranks.join("config.json"))["quantization"]["quant_algo"], "W4A16_AWQ");
    let by_experts = export(
        &case,
        &format!("{}\ntarget: {{runtime: tensorrt-llm}}", awq.replace("tensor: 4", "tensor: 4, expert: 2")),
    );
    assert!((kl(&ranks) / kl(&by_experts) - 1.0).abs() < 0.01);
}

#[test]
fn every_family_that_vllm_takes_keeps_its_logits() {
    Case::each("families", "target: {runtime: vllm}\nparallelism: {tensor: 2}", |case| {
        let ran = case.home.build();
        let family = read_json(case.home.path("model/config.json"))["model_type"].take();
        if ["gpt2", "bloom", "chatglm"].iter().any(|other| family == *other) {
            ran.fails(1, &["`target.runtime` is vllm, which cannot take this model: it takes llama"]);
        } else {
            ran.ok();
            assert!(kl(&case.home.path("out")) < 1e-8);
        }
    });
}

#[test]
fn a_quantized_checkpoint_keeps_the_very_words_of_its_packer() {
    for name in ["awq", "gptq-v1"] {
        let case = Case::new(&format!("quantized/{name}"), "");
        let out = export(&case, "target: {runtime: vllm}");
        let [theirs, ours] = [case.home.path("model"), out.clone()]
            .map(|folder| std::fs::read(folder.join("model.safetensors")).unwrap());
        let [theirs, ours] =
            [&theirs, &ours].map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
        let fields: &[&str] =
            if name == "awq" { &["scales"] } else { &["scales", "qweight", "qzeros", "g_idx"] };
        for field in fields.iter().map(|field| format!("model.layers.1.mlp.down_proj.{field}")) {
            assert!(theirs.tensor(&field).unwrap() == ours.tensor(&field).unwrap(), "{name}: {field}");
        }
        assert!(kl(&out) < 1e-4);
    }
}

#[test]
fn a_gptq_checkpoint_with_zero_points_keeps_its_integers_in_a_packing_that_vllm_loads() {
    let case = Case::new("quantized/gptq-v1-asymmetric", "");
    let out = export(&case, "target: {runtime: vllm}");
    let settings = &read_json(out.join("config.json"))["quantization_config"];
    assert_eq!(settings["quant_method"], "compressed-tensors");
    assert_eq!(settings["config_groups"]["group_0"]["weights"]["symmetric"], false);
    assert!(kl(&out) < 1e-4);
}

#[test]
fn megatron_core_runs_every_layout_and_gives_the_logits_of_transformers() {
    let layouts = [
        ("wide/llama", "{tensor: 4}"),
        ("wide/llama", "{tensor: 2, pipeline: 2, virtual_pipeline: 2}"),
        ("wide/tied", "{layers_per_stage: [1, 3]}"),
        ("wide/tied", "{tensor: 2}"),
        ("wide/mixtral", "{expert: 2, pipeline: 2}"),
        ("wide/mixtral", "{tensor: 2}"),
        ("families/qwen2", "{tensor: 2}"),
        ("families/qwen3", "{tensor: 2}"),
        ("families/chatglm3", "{tensor: 2}"),
        ("adapters/lora-dora", "{tensor: 2}"),
    ];
    let cases = layouts.map(|(name, layout)| (Case::new(name, ""), layout));
    let both = |(case, layout): &(Case, &str)| {
        [
            case.home.path("expected.json"),
            export(case, &format!("target: {{hardware: ascend}}\nparallelism: {layout}")),
        ]
    };
    let distances = read_with("in_megatron.py", &cases.iter().flat_map(both).collect::<Vec<_>>());
    assert!(
        list(&distances).len() == layouts.len()
            && list(&distances).iter().all(|far| far.as_f64().unwrap() < 1e-4),
        "{distances}"
    );
}

#[test]
fn mindspeed_s_own_layouts_pass_with_arguments_that_match() {
    let case = Case::new("wide/mixtral", "");
    let options = "{noop_layers: [0, 3], grouped_gemm: true, transformer_engine: true, vocabulary_multiple: 128, task: chat}";
    let spec = format!(
        "target: {{hardware: ascend, dtype: bfloat16, options: {options}}}\nparallelism: {{tensor: 2, expert: 2, pipeline: 2}}"
    );
    let out = export(
        &case,
        &format!(
            "{spec}\nserve: {{flash_attention: true, defaults: {{temperature: 0.7, max_new_tokens: 9}}}}"
        ),
    );
    assert_eq!(names(out.join("iter_0000001"))[7], "mp_rank_01_001_001");
    case.home.write("bin/torchrun", "#!/bin/sh\necho \"$@\"");
    let mut script = Command::new(out.join("launch.sh"));
    let said = Ran::of(script.arg("--more").env("PATH", executables(&case.home.path("bin"))), "").ok();
    assert_has(
        said,
        &[
            "--nproc_per_node 8 inference.py",
            "--noop-layers 0,3 --num-layers 4",
            "--padded-vocab-size 768",
            "--expert-model-parallel-size 2 --moe-grouped-gemm",
            &format!("--load {} ", out.display()),
            "--use-kv-cache --use-flash-attn --task chat",
            "--temperature 0.7 ",
            "--max-new-tokens 9 ",
            "--more\n",
        ],
    );
}

#[test]
fn tensorrt_llm_s_tensors_equal_those_of_megatron_s_exporter() {
    let layouts = [
        ("llama", "{tensor: 4}", "{parallel_embedding: vocabulary}"),
        ("llama", "{tensor: 2, pipeline: 2}", "{}"),
        ("mixtral", "{tensor: 2}", "{workers: 1}"),
    ];
    let cases =
        layouts.map(|(name, layout, options)| (Case::new(&format!("wide/{name}"), ""), layout, options));
    let both = |(case, layout, options): &(Case, &str, &str)| {
        let ranks = format!("target: {{runtime: tensorrt-llm, options: {options}}}\nparallelism: {layout}");
        ["target: {hardware: ascend}", &ranks]
            .map(|target| export(case, &format!("{target}\nquantization: float16")))
    };
    assert_eq!(
        read_with("by_exporter.py", &cases.iter().flat_map(both).collect::<Vec<_>>()),
        json!([124, 62, 34])
    );
}

#[test]
fn every_form_of_tensorrt_llm_loses_the_same_on_any_split() {
    let case = Case::new("wide/llama", "");
    let forms = [
        ("int8", "", "W8A16"),
        ("int8", "weight_only_plugin: false", "W8A16"),
        ("{weights: int4, group_size: -1, method: rtn}", "", "W4A16"),
        ("{weights: int4, method: awq, kv_cache: int8}", "parallel_embedding: hidden", "W4A16_AWQ"),
        (
            "{method: smoothquant, activations: {per_token: false}}",
            "",
            "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN",
        ),
        (
            "{method: smoothquant, activations: {per_token: false, per_channel: false}}",
            "",
            "W8A8_SQ_PER_TENSOR_PLUGIN",
        ),
        ("{method: smoothquant, kv_cache: int8}", "", "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"),
        ("{weights: fp8, kv_cache: fp8}", "parallel_embedding: vocabulary", "FP8"),
    ];
    for (form, options, algorithm) in forms {
        let spec = format!("target: {{runtime: tensorrt-llm, options: {{{options}}}}}\nquantization: {form}");
        let [whole, split] = ["", "parallelism: {tensor: 2, pipeline: 3}"]
            .map(|layout| export(&case, &format!("{spec}\n{layout}")));
        assert_eq!(read_json(split.join("config.json"))["quantization"]["quant_algo"], algorithm);
        // A rank scales its own part of a row or of a token, which is finer.
        assert!(
            kl(&whole) > 1e-7 && (0.6..1.25).contains(&(kl(&split) / kl(&whole))),
            "{form}: {} and {}",
            kl(&whole),
            kl(&split)
        );
    }
    let folder = export(&case, "target: {runtime: tensorrt-llm, sdk: '>=1.3'}\nparallelism: {tensor: 2}");
    let commands = read_json(folder.join("launch.json"));
    assert!(commands["build"].is_null() && folder.join("model.safetensors").exists());
    assert_has(
        &commands["launch"],
        &[r#"["trtllm-serve","{engine}","--backend","pytorch""#, r#""--tp_size","2""#],
    );
}

#[test]
fn optimum_neuron_s_parsers_take_the_commands() {
    let case = Case::new("wide/llama", "");
    let spec = "target: {hardware: neuron, device: trn1.2xlarge, batch_size: 2, sequence_length: 256}\nparallelism: {tensor: 2}";
    let out = export(&case, &format!("{spec}\nquantization: float16"));
    assert_eq!(read_json(out.join("config.json"))["torch_dtype"], "float16");
    let parsed = read_with("neuron_parser.py", &[out]);
    for own in list(&parsed) {
        assert_eq!(
            json!([own["tensor_parallel_size"], own["batch_size"], own["sequence_length"]]),
            json!([2, 2, 256])
        );
    }
    assert_eq!((&parsed[0]["instance_type"], &parsed[0]["output"]), (&json!("trn1"), &parsed[1]["model"]));
}

struct Deaf;

impl ProgressObserver for Deaf {
    fn step(&mut self, _: &'static str) {}

    fn progress(&mut self, _: u64, _: u64) {}
}

/// Why the gate refuses a folder, which may be damaged.
fn refusal(case: &Case, folder: &Path, format: &ExportFormat) -> Option<(CheckName, String)> {
    let weights = &crate::reference::open(&case.home.path("model"));
    let limits =
        &Limits { tokens: Some(64), ..Limits::defaults(&weights.description().into(), 32, KvCache::Float32) };
    let load = enginery_runtime::Load::new(1, 64, KvCache::Float32);
    let trial = GateSetup {
        engine: folder,
        devices: &Default::default(),
        load,
        serving: Serving::default(),
        threads: 1,
        limits,
        eval: None,
    };
    let (checkpoint, cache) = (Some(ReferenceWeights { weights, id: "a" }), &case.home.path("cache"));
    let gate = Gate {
        checkpoint,
        transforms: WeightTransforms::default(),
        original: None,
        text: None,
        setup: trial,
        cache,
    };
    let verdict = gate.simulate(format, None, &mut Deaf).unwrap().finish(format, None, &mut Deaf).unwrap();
    let failed = verdict
        .checks
        .into_iter()
        .find(|check| check.passed == Some(false) && check.name != CheckName::Generation);
    failed.map(|check| (check.name, check.detail))
}

#[test]
fn the_gate_refuses_ranks_that_are_swapped_missing_unequal_or_launched_otherwise() {
    let case = Case::new("wide/llama", "");
    let damaged = |damage: &dyn Fn(&str), words: &str| {
        let out = export(&case, "target: {runtime: tensorrt-llm}\nparallelism: {tensor: 2}");
        assert_eq!(refusal(&case, &out, &ExportFormat::TensorRt), None);
        damage(out.to_str().unwrap());
        let (name, detail) = refusal(&case, &out, &ExportFormat::TensorRt).expect(words);
        assert!(name == CheckName::Weights && detail.contains(words), "{name}: {detail}");
    };
    let edit = |out: &str, change: &dyn Fn(&mut case::Tensors)| {
        case.edit_tensors(&format!("{out}/rank1.safetensors"), change)
    };
    let name = |module: &str| format!("transformer.layers.2.{module}.weight");
    damaged(
        &|out| _ = std::fs::copy(format!("{out}/rank0.safetensors"), format!("{out}/rank1.safetensors")),
        "is off by",
    );
    damaged(&|out| std::fs::remove_file(format!("{out}/rank1.safetensors")).unwrap(), "rank1");
    damaged(
        &|out| edit(out, &|all| _ = all.insert(name("mlp.fc"), all[&name("mlp.gate")].clone())),
        "layers.2",
    );
    damaged(
        &|out| {
            edit(out, &|all| _ = all.insert(name("input_layernorm"), all[&name("post_layernorm")].clone()))
        },
        "layers.2",
    );
    damaged(&|out| case.edit_json(&format!("{out}/config.json"), json!({ "rotary_base": 5e5 })), "`rope`");

    let out = export(&case, "target: {hardware: ascend}\nparallelism: {tensor: 2}");
    let words: Vec<String> =
        serde_json::from_value(read_json(out.join("launch.json"))["launch"].take()).unwrap();
    assert_eq!(refusal(&case, &out, &ExportFormat::Megatron { arguments: words.clone() }), None);
    for flag in ["--tensor-model-parallel-size", "--num-query-groups", "--rotary-base"] {
        let mut arguments = words.clone();
        arguments[words.iter().position(|word| word == flag).unwrap() + 1] = "1".into();
        assert_eq!(
            refusal(&case, &out, &ExportFormat::Megatron { arguments }).expect(flag).0,
            CheckName::Weights
        );
    }
}

#[test]
fn other_commands_cost_no_second_calibration_and_a_folder_is_replaced_whole() {
    let spec = |more: &str| format!("target: {{hardware: ascend{more}}}\nparallelism: {{tensor: 2}}");
    let case = Case::new("wide/llama", &spec(""));
    let first = case.home.build().json();
    case.spec(&spec(", batch_size: 1"));
    let ran = case.home.build();
    assert_has(&ran.err, &[&format!("the weights are those of the engine {}", text(&first["engine"]))]);
    assert_ne!(ran.json()["engine"], first["engine"]);
    case.home.run(&["serve", "out"]).fails(1, &["is an engine for mindspeed", "launch.sh"]);
    case.spec("");
    case.home.build().ok();
    assert!(!case.home.path("out/iter_0000001").exists() && !case.home.path("out/launch.sh").exists());
}

#[test]
fn an_export_as_a_model_is_held_to_the_spec_s_device_and_to_its_own_recipe() {
    let spec = "target: {runtime: tensorrt-llm, sdk: 1.2.2, options: {workers: 2}}\nparallelism: {tensor: 2}";
    let case = Case::new("wide/tied", &format!("{spec}\nquantization: bfloat16"));
    let home = &case.home;
    home.build().ok();
    assert_has(&read_json(home.path("out/launch.json"))["build"], &[r#""--workers","2""#]);
    // As its build.sh would.
    home.write("out/engine/rank0.engine", "");
    home.build().ok();
    case.spec(spec);
    home.build().fails(2, &["was compiled from another engine"]);
    assert!(home.path("out/rank1.safetensors").exists());

    let plan = |target: &str| {
        home.write("jobs/tiny.yaml", format!("model: ../out\ntarget: {{runtime: tensorrt-llm, {target}}}"));
        home.run(&["plan", "jobs"])
    };
    plan("device: l4").ok();
    plan("device: t4").fails(1, &["bfloat16, which t4 lacks"]);
    plan("device: g5.xlarge").fails(1, &["takes 2 devices"]);
    plan("sdk: '>=1.3'").fails(1, &["only up to 1.2"]);
    let mut manifest = read_json(home.path("out/manifest.json"));
    manifest["recipe"]["export"]["launch"]["split"]["tensor"] = 4.into();
    home.write("out/manifest.json", manifest.to_string());
    plan("device: l4").fails(1, &[]);
}
