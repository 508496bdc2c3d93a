//! Plans for devices that are not here, of models that are too large to be here.

use std::fs;

use enginery_model::Description;

use crate::support::*;

const GIB: f64 = (1u64 << 30) as f64;

/// With a model of tests/configs in `model/`, and a hole in the file where its weights would be.
pub fn hollow(name: &str) -> Home {
    let (home, config) = (Home::new(), read_json(project(&format!("tests/configs/{name}.json"))));
    let model = Description::from_config(config.as_object().unwrap().clone()).unwrap();
    let shapes: std::collections::BTreeMap<_, _> = model
        .roles()
        .map(|role| model.standard_location(role))
        .map(|place| (place.tensor, place.shape))
        .collect();
    let dtype = if config["torch_dtype"] == "float16" { "F16" } else { "BF16" };
    Tiny { config, ..Tiny::llama() }.save(home.path("model"));
    checkpoint::write_hollow(shapes, dtype, &home.path("model"));
    home
}

fn plan(home: &Home) -> Value {
    home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take()
}

fn example(file: &str) -> Value {
    let spec = fs::read_to_string(project(&format!("examples/targets/{file}.yaml"))).unwrap();
    let model = spec.lines().find_map(|line| line.strip_prefix("model: ")).unwrap();
    let home = hollow(model.split_once('/').unwrap().1);
    home.write("jobs/tiny.yaml", spec.replace(model, "../model"));
    plan(&home)
}

/// The number of ranks, and the first one's weights and KV cache in GiB.
fn ranks(plan: &Value) -> (usize, [f64; 2]) {
    let gib = |key: &str| (10.0 * plan["ranks"][0][key].as_f64().unwrap() / GIB).round() / 10.0;
    (list(&plan["ranks"]).len(), ["weights_bytes", "kv_cache_bytes"].map(gib))
}

#[test]
fn the_examples_for_other_hardware_plan_with_the_sizes_that_arithmetic_gives() {
    let all = [
        // 6.74e9 weights of two bytes; 2 x 32 layers x 4096 x 2 bytes for each of 2 x 2048 tokens.
        ("llama2-inferentia", "float16", (2, [6.3, 1.0])),
        // 46.4e9 weights of 4 + 20/128 bits, and 0.26e9 of 16; 2 x 32 x 1024 x 2 bytes for each of 4 x 4096 tokens.
        ("mixtral-awq", "W4A16 in groups of 128 with zero points", (4, [5.7, 0.5])),
        // 6.48e9 weights of one byte, and 0.26e9 of two.
        ("llama-smoothquant", "W8A8 per channel, activations per token", (1, [6.5, 8.0])),
        // 12.4 GiB of weights and 12.5 of cache do not fit into one device's 22.
        ("llama-fp8", "FP8 per tensor, activations static", (2, [6.4, 6.3])),
        ("llama2-ascend", "float16", (8, [3.0, 1.6])),
        ("chatglm3-ascend", "float16", (2, [5.8, 0.2])),
    ];
    assert_eq!(names(project("examples/targets")).len(), all.len());
    for (file, form, sizes) in all {
        let plan = example(file);
        assert_eq!((text(&plan["export"]["form"]), ranks(&plan)), (form, sizes), "{file}");
        assert!(
            plan["ranks"][0]["headroom_bytes"].as_u64() > Some(0)
                && !list(&plan["export"]["left"]).is_empty()
        );
    }
}

#[track_caller]
fn assert_refused(home: &Home, cases: &[(&str, &[&str])]) {
    for (spec, words) in cases {
        home.spec("tiny.yaml", spec);
        home.run(&["plan", "jobs"]).fails(1, &[&["tiny.yaml:"], *words].concat());
    }
}

#[test]
fn a_split_that_cannot_work_is_refused_with_the_numbers_and_the_nearest_that_can() {
    let home = hollow("Llama-2-7b-chat-hf");
    assert_refused(
        &home,
        &[
            ("target: {runtime: vllm}\nparallelism: {tensor: 3}", &["is 3", "32", "set it to 2 or 4"]),
            (
                "target: {runtime: vllm}\nparallelism: {tensor: 4}\nquantization: {weights: int4, group_size: 128}",
                &["11008", "set it to 2", "`quantization.group_size` to 64"],
            ),
            (
                "target: {hardware: neuron, device: inf2.xlarge}\nparallelism: {tensor: 4}",
                &["4 devices, and inf2.xlarge has 2", "set it to 2"],
            ),
            (
                "target: {runtime: vllm, device: l4, batch_size: 16}",
                &["l4", "32.0 GiB of KV cache", "{pipeline: 3}"],
            ),
            (
                "target: {runtime: vllm}\nparallelism: {expert: 2}",
                &["`parallelism.expert` is 2", "set it to 1"],
            ),
            (
                "target: {runtime: tensorrt-llm}\nparallelism: {layers_per_stage: [10, 22]}",
                &["evenly", "[16, 16]"],
            ),
            (
                "target: {hardware: ascend}\nparallelism: {pipeline: 4, virtual_pipeline: 3}",
                &["set it to 2 or 4"],
            ),
            (
                "target: {runtime: vllm, device: g5.12xlarge}\nparallelism: {data: 8, tensor: 2}",
                &["`parallelism.data`", "lower it"],
            ),
            ("target: {hardware: neuron}\nparallelism: {pipeline: 2}", &["has no pipeline stages"]),
            ("target: {runtime: tensorrt-llm}\nparallelism: auto", &["`target.device` or `target.memory`"]),
        ],
    );
    home.spec("tiny.yaml", "target: {runtime: vllm}\nparallelism: {tensor: 4}\nquantization: int4");
    assert_eq!(plan(&home)["defaults"]["quantization.group_size"], 64);
}

#[test]
fn a_form_or_a_key_that_the_runtime_lacks_is_refused() {
    assert_refused(
        &hollow("Llama-2-7b-chat-hf"),
        &[
            (
                "target: {runtime: vllm, device: a100-80gb}\nquantization: fp8",
                &["FP8, which a100-80gb lacks", "smoothquant"],
            ),
            ("target: {runtime: vllm, device: t4, dtype: bfloat16}", &["bfloat16, which t4 lacks"]),
            ("target: {runtime: vllm}\nquantization: q4_k", &["a type that vllm lacks", "`int4`"]),
            ("target: {runtime: vllm}\nquantization: {kv_cache: int8}", &["the nearest form is `fp8`"]),
            ("target: {hardware: ascend}\nquantization: int8", &["quantized weights, which mindspeed lacks"]),
            ("target: {runtime: tensorrt-llm, sdk: '1.3'}\nquantization: int4", &["from 1.3 on"]),
            ("target: {runtime: tensorrt-llm, sdk: '1.3', options: {fused_mlp: false}}", &["only up to 1.2"]),
            ("target: {runtime: vllm, options: {max_beams: 2}}", &["it is for tensorrt-llm"]),
            ("target: {runtime: vllm}\nserve: {lookup: true}", &["only the embedded runtime has it"]),
            ("target: {runtime: tensorrt-llm, hardware: rocm}", &["embedded or vllm"]),
            ("target: {device: inf2.xlarge}", &["vllm or optimum-neuron"]),
            ("target: {device: a100-80g}", &["did you mean `a100-80gb`"]),
            (
                "target: {runtime: vllm}\nserve: {defaults: {max_new_tokens: 9}}",
                &["`serve.defaults.max_new_tokens` has no effect"],
            ),
            ("target: {sdk: '1.2'}", &["this runtime needs no tool"]),
            ("target: {runtime: vllm, sdk: newest}", &["must name versions"]),
        ],
    );
}

#[test]
fn auto_takes_the_fewest_devices_of_a_kind_that_the_user_adds() {
    let home = hollow("Mixtral-8x7B-Instruct-v0.1").set("ENGINERY_DEVICES_FILE", "devices.yaml");
    home.write(
        "devices.yaml",
        "Big: {hardware: cuda, memory: 100GiB}\nsmall: {hardware: CUDA, memory: 9GiB}",
    );
    assert_has(home.run(&["devices"]).ok(), &["big", "100GiB", "inf2.xlarge"]);
    // Its weights take 87 GiB.
    for (device, layout) in [("big", [1, 1]), ("a100-80gb", [2, 1]), ("l40s", [1, 3]), ("small", [2, 8])] {
        home.spec("tiny.yaml", &format!("target: {{runtime: vllm, device: {device}}}\nparallelism: auto"));
        let split = &plan(&home)["placement"]["parallelism"];
        assert_eq!(
            split["tensor"].as_u64().unwrap() * split["pipeline"].as_u64().unwrap(),
            layout[0] * layout[1],
            "{device}: {split}"
        );
    }
    home.spec("tiny.yaml", "target: {device: l4}\nparallelism: auto\nquantization: q4_0");
    assert_has(
        home.run(&["plan", "jobs"]).ok(),
        &["embedded on cuda, tensor 2", "0 to 1: 32 layers", "of headroom"],
    );
    home.write("devices.yaml", "big:\n  hardware: cuda\n  memroy: 1GiB");
    home.run(&["plan", "jobs"]).fails(2, &["devices.yaml:3", "did you mean `memory`"]);
}

#[test]
fn a_form_that_vllm_would_not_load_is_refused() {
    let refused = "which vllm does not load";
    assert_refused(
        &hollow("Llama-2-7b-chat-hf"),
        &[
            (
                "target: {runtime: vllm, options: {packing: gptq}}\nquantization: {weights: int4, symmetric: false}",
                &[refused, "GPTQ's packing with zero points", "compressed-tensors"],
            ),
            ("target: {runtime: vllm, hardware: cpu}\nquantization: int8", &[refused, "smoothquant"]),
            (
                "target: {runtime: vllm, hardware: rocm}\nquantization: {weights: int8, symmetric: false}",
                &[refused, "symmetric: true"],
            ),
        ],
    );
    let experts = hollow("Mixtral-8x7B-Instruct-v0.1");
    let fp8 = |scales: &str| {
        format!("target: {{runtime: vllm}}\nquantization: {{weights: fp8, activations: {{{scales}}}}}")
    };
    assert_refused(
        &experts,
        &[
            (
                "target: {runtime: vllm}\nquantization: {method: smoothquant, activations: {per_token: false}}",
                &[refused, "experts"],
            ),
            (&fp8("per_token: false"), &[refused, "experts"]),
            (&fp8("per_channel: false"), &[refused, "experts"]),
            (
                "target: {runtime: vllm, hardware: rocm}\nquantization: {weights: int4, group_size: -1}",
                &[refused, "`group_size`"],
            ),
        ],
    );
    experts.spec("tiny.yaml", &fp8("per_token: false, per_channel: false"));
    assert_eq!(plan(&experts)["export"]["form"], "FP8 per tensor, activations static");
}

#[test]
fn vllm_gets_bfloat16_for_the_families_that_it_refuses_in_float16() {
    for family in ["gemma2", "gemma3", "glm4"] {
        let case = Case::new(&format!("families/{family}"), "target: {runtime: vllm, dtype: float16}");
        case.assert_plan_fails(&["`target.dtype` calls for float16", "bfloat16"]);
        case.spec("target: {runtime: vllm}\nquantization: {weights: int8, group_size: -1}");
        assert_eq!(plan(&case.home)["precision"]["head"], "bfloat16", "{family}");
    }
}
