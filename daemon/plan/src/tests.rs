//! Plans a tiny Llama checkpoint for imaginary hosts, which each test describes.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use enginery_artifact::ToolVersions;
use enginery_base::error::Result;
use enginery_model::{Files, Header, ModelChanges, WeightsMetadata};
use enginery_spec::Hardware;
use enginery_targets::devices::DeviceCatalog;
use serde_json::{Map, json};

use crate::{CheckpointMetadata, HostDevice, HostInfo, Plan, PlanInput, PlannedKind, Sources};

const HIDDEN: usize = 256;
const VOCABULARY: usize = 256;
const LAYERS: usize = 2;
const GIB: u64 = 1 << 30;

fn write_config(folder: &Path) {
    let config = json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS,
        "num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 2048,
        "tie_word_embeddings": true, "bos_token_id": 0, "eos_token_id": 0,
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

/// Writes a byte-level tokenizer that has one token for each byte.
fn write_tokenizer(folder: &Path) {
    // Byte-level BPE spells a printable byte as itself, and the other 68 bytes as the characters from 256 on.
    let printable = (33..=126).chain(161..=172).chain(174..=255);
    let symbols = printable.chain(256..324).map(|code| char::from_u32(code).unwrap().to_string());
    let vocabulary: Map<_, _> = symbols.enumerate().map(|(id, symbol)| (symbol, json!(id))).collect();
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

fn write_zero_weights(path: &Path) {
    let mut shapes =
        vec![("embed_tokens".to_owned(), vec![VOCABULARY, HIDDEN]), ("norm".to_owned(), vec![HIDDEN])];
    for layer in 0..LAYERS {
        for name in
            ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]
        {
            shapes.push((format!("layers.{layer}.{name}_proj"), vec![HIDDEN, HIDDEN]));
        }
        for name in ["input_layernorm", "post_attention_layernorm"] {
            shapes.push((format!("layers.{layer}.{name}"), vec![HIDDEN]));
        }
    }
    let mut header = Map::new();
    let mut offset = 0;
    for (name, shape) in shapes {
        let end = offset + 2 * shape.iter().product::<usize>();
        let entry = json!({ "dtype": "BF16", "shape": shape, "data_offsets": [offset, end] });
        header.insert(format!("model.{name}.weight"), entry);
        offset = end;
    }
    let header = json!(header).to_string();
    let mut bytes = (header.len() as u64).to_le_bytes().to_vec();
    bytes.extend(header.as_bytes());
    bytes.resize(bytes.len() + offset, 0);
    fs::write(path, bytes).unwrap();
}

fn cpu_host() -> HostInfo {
    HostInfo {
        catalog: Arc::new(DeviceCatalog::load(None).unwrap()),
        threads: 4,
        devices: Vec::new(),
        tool_versions: None,
        has_cpu_ranks: true,
        knows_architecture: |_| true,
    }
}

fn cuda_host(count: usize, memory_bytes: u64) -> HostInfo {
    let gpu = |_| HostDevice { hardware: Hardware::Cuda, memory_bytes: Some(memory_bytes) };
    HostInfo { devices: (0..count).map(gpu).collect(), ..cpu_host() }
}

/// `keys` are the spec's keys other than `model`.
fn plan(keys: &str, host: &HostInfo) -> Result<Plan> {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    fs::create_dir(&folder).unwrap();
    let weights = folder.join("model.safetensors");
    write_config(&folder);
    write_tokenizer(&folder);
    write_zero_weights(&weights);
    let spec = root.path().join("tiny.yaml");
    fs::write(&spec, format!("model: {{path: {}}}\n{keys}\n", json!(folder))).unwrap();
    let job = enginery_spec::read_spec_file(&spec, "tiny.yaml", None).remove(0).job.unwrap();

    let headers = vec![Header::read("model.safetensors", &weights).unwrap()];
    let parts = WeightsMetadata { files: Files::in_folder(&folder).unwrap(), headers };
    let model = CheckpointMetadata { parts, pin: None, folder: None, missing_bytes: 0 };
    let sources = Sources {
        model,
        changes: ModelChanges::default(),
        reference: None,
        adapters: Default::default(),
        dataset: None,
    };
    crate::plan(&job, &PlanInput::Sources(Box::new(sources)), host)
}

fn host_problem(keys: &str, host: &HostInfo) -> String {
    plan(keys, host).unwrap().host_problem.expect("the host lacks something").message
}

#[test]
fn the_hardware_is_the_hosts_gpu_unless_the_spec_names_another() {
    let hardware = |keys, host| plan(keys, &host).unwrap().placement.hardware;
    assert_eq!(hardware("", cpu_host()), Hardware::Cpu);
    assert_eq!(hardware("", cuda_host(1, 8 * GIB)), Hardware::Cuda);
    assert_eq!(hardware("target: {hardware: cpu}", cuda_host(1, 8 * GIB)), Hardware::Cpu);
}

#[test]
fn a_host_that_cannot_run_the_split_still_gets_a_plan_that_says_so() {
    let split = "parallelism: {tensor: 2}";
    assert!(plan(split, &cuda_host(2, 8 * GIB)).unwrap().host_problem.is_none());
    assert!(host_problem(split, &cuda_host(1, 8 * GIB)).contains("2 cuda devices, but this host has 1"));
    assert!(host_problem(split, &HostInfo { has_cpu_ranks: false, ..cpu_host() }).contains("RPC backend"));
}

#[test]
fn automatic_parallelism_takes_the_fewest_of_the_hosts_gpus_that_fit() {
    let ranks = |memory_bytes| plan("parallelism: auto", &cuda_host(4, memory_bytes)).unwrap().ranks;
    let single = ranks(8 * GIB);
    assert_eq!(single.len(), 1);
    let needed_bytes = single[0].memory.total();
    assert_eq!(ranks(needed_bytes).len(), 1);
    assert_eq!(ranks(needed_bytes - 1).len(), 2);
}

#[test]
fn the_hosts_threads_change_nothing_but_the_time_of_a_calibration() {
    let json_without_seconds = |threads| {
        let plan = plan("quantization: {weights: int4, method: gptq}", &HostInfo { threads, ..cpu_host() });
        let mut json = json!(plan.unwrap());
        assert!(json["calibration"]["seconds"].take().is_u64());
        json["model"].take();
        json
    };
    assert_eq!(json_without_seconds(1), json_without_seconds(64));
}

#[test]
fn an_export_leaves_its_launch_to_the_user_unless_the_host_has_the_tool() {
    let keys = "target: {runtime: vllm, hardware: cpu, sdk: \">=0.30\"}";
    let with_vllm = |version: &str| {
        let versions =
            ToolVersions { sdk: version.into(), packages: [("vllm".into(), version.into())].into() };
        HostInfo { tool_versions: Some(Ok(versions)), ..cpu_host() }
    };
    let is_served = |host| match plan(keys, &host).unwrap().kind {
        PlannedKind::Export(export) => export.summary.served,
        PlannedKind::Embedded => panic!("vllm takes an export"),
    };
    assert!(!is_served(cpu_host()));
    assert!(is_served(with_vllm("0.36.0")));
    assert!(plan(keys, &with_vllm("0.20.0")).unwrap_err().to_string().contains("`target.sdk`"));
}

#[test]
fn one_error_holds_the_problems_of_every_step() {
    let keys = "target: {sequence_length: 4096}\nparallelism: {tensor: 8}\nvalidate: {min_cosine: 0.9}";
    let problems = plan(keys, &cpu_host()).unwrap_err().problems;
    for key in ["`target.sequence_length`", "`validate.min_cosine`", "`parallelism.tensor`"] {
        assert!(problems.iter().any(|problem| problem.message.contains(key)), "{key} in {problems:?}");
    }
}

#[test]
fn the_json_has_the_documented_fields_in_order() {
    let json = json!(plan("", &cpu_host()).unwrap());
    let keys: Vec<&str> = json.as_object().unwrap().keys().map(String::as_str).collect();
    let expected = "model commit architecture parameters capabilities download_bytes missing_bytes precision bits_per_weight \
        fallbacks engine_bytes build_memory_bytes least_memory_bytes serve_memory_bytes placement ranks export tool \
        load serving limits defaults warnings reference changes method calibration";
    assert_eq!(keys.join(" "), expected);
}
