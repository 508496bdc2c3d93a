//! DeepSeek V3 at its real sizes, and with ever more experts.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use half::bf16;

use crate::support::*;

const BLOCK: usize = 128;
const TENSORS_PER_SHARD: usize = 564;

#[derive(Clone, Copy)]
enum Kind {
    Fp8,
    Scales,
    Matrix,
    Norm,
}

struct Tensor {
    name: String,
    kind: Kind,
    shape: Vec<usize>,
}

impl Tensor {
    fn dtype(&self) -> (&'static str, usize) {
        match self.kind {
            Kind::Fp8 => ("F8_E4M3", 1),
            Kind::Scales => ("F32", 4),
            Kind::Matrix | Kind::Norm => ("BF16", 2),
        }
    }

    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Values that are random enough for every expert to get some tokens.
    fn noise(&self, state: &mut u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        let (_, value_bytes) = self.dtype();
        while bytes.len() < self.count() * value_bytes {
            *state ^= *state << 13;
            *state ^= *state >> 7;
            *state ^= *state << 17;
            match self.kind {
                // The mask keeps each magnitude below 2.
                Kind::Fp8 => bytes.extend((*state & 0xbfbf_bfbf_bfbf_bfbf).to_le_bytes()),
                Kind::Scales => bytes.extend(0.03f32.to_le_bytes()),
                Kind::Matrix => bytes.extend(bf16::from_f32(f32::from(*state as i8) / 1024.0).to_le_bytes()),
                Kind::Norm => bytes.extend(bf16::ONE.to_le_bytes()),
            }
        }
        bytes
    }
}

/// The tensors of the published checkpoint, for the sizes in `config`.
fn tensors(config: &Value) -> Vec<Tensor> {
    let size = |key: &str| config[key].as_u64().unwrap() as usize;
    let (hidden, heads) = (size("hidden_size"), size("num_attention_heads"));
    let (query_rank, kv_rank) = (size("q_lora_rank"), size("kv_lora_rank"));
    let (unrotated, rotated) = (size("qk_nope_head_dim"), size("qk_rope_head_dim"));
    let (value_size, experts) = (size("v_head_dim"), size("n_routed_experts"));

    let mut all = Vec::new();
    let mut add = |name: String, kind: Kind, shape: &[usize]| {
        if matches!(kind, Kind::Fp8) {
            let shape = shape.iter().map(|size| size.div_ceil(BLOCK)).collect();
            all.push(Tensor { name: format!("{name}_scale_inv"), kind: Kind::Scales, shape });
        }
        all.push(Tensor { name, kind, shape: shape.into() });
    };
    add("model.embed_tokens.weight".into(), Kind::Matrix, &[size("vocab_size"), hidden]);
    add("lm_head.weight".into(), Kind::Matrix, &[size("vocab_size"), hidden]);
    add("model.norm.weight".into(), Kind::Norm, &[hidden]);
    for layer in 0..size("num_hidden_layers") + size("num_nextn_predict_layers") {
        let mut add =
            |name: &str, kind, shape: &[usize]| add(format!("model.layers.{layer}.{name}"), kind, shape);
        add("input_layernorm.weight", Kind::Norm, &[hidden]);
        add("self_attn.q_a_proj.weight", Kind::Fp8, &[query_rank, hidden]);
        add("self_attn.q_a_layernorm.weight", Kind::Norm, &[query_rank]);
        add("self_attn.q_b_proj.weight", Kind::Fp8, &[heads * (unrotated + rotated), query_rank]);
        add("self_attn.kv_a_proj_with_mqa.weight", Kind::Fp8, &[kv_rank + rotated, hidden]);
        add("self_attn.kv_a_layernorm.weight", Kind::Norm, &[kv_rank]);
        add("self_attn.kv_b_proj.weight", Kind::Fp8, &[heads * (unrotated + value_size), kv_rank]);
        add("self_attn.o_proj.weight", Kind::Fp8, &[hidden, heads * value_size]);
        add("post_attention_layernorm.weight", Kind::Norm, &[hidden]);

        let mut mlps = vec!["mlp".to_owned()];
        let mut width = size("intermediate_size");
        if layer >= size("first_k_dense_replace") {
            add("mlp.gate.weight", Kind::Matrix, &[experts, hidden]);
            add("mlp.gate.e_score_correction_bias", Kind::Scales, &[experts]);
            mlps = (0..experts).map(|expert| format!("mlp.experts.{expert}")).collect();
            mlps.push("mlp.shared_experts".into());
            width = size("moe_intermediate_size");
        }
        for mlp in mlps {
            add(&format!("{mlp}.gate_proj.weight"), Kind::Fp8, &[width, hidden]);
            add(&format!("{mlp}.up_proj.weight"), Kind::Fp8, &[width, hidden]);
            add(&format!("{mlp}.down_proj.weight"), Kind::Fp8, &[hidden, width]);
        }
        if layer == size("num_hidden_layers") {
            add("eh_proj.weight", Kind::Matrix, &[hidden, 2 * hidden]);
            for norm in ["enorm.weight", "hnorm.weight", "shared_head.norm.weight"] {
                add(norm, Kind::Norm, &[hidden]);
            }
            for copy in ["embed_tokens.weight", "shared_head.head.weight"] {
                add(copy, Kind::Matrix, &[size("vocab_size"), hidden]);
            }
        }
    }
    all
}

/// Writes shards with an index. With `is_hollow`, each has a hole where its weights would be.
fn write_shards(folder: &Path, tensors: &[Tensor], is_hollow: bool) {
    let mut weight_map = serde_json::Map::new();
    let mut noise_state = 0x9e37_79b9_7f4a_7c15;
    for (index, shard) in tensors.chunks(TENSORS_PER_SHARD).enumerate() {
        let file_name = format!("model-{index:05}.safetensors");
        let mut header = serde_json::Map::new();
        let mut end = 0;
        for tensor in shard {
            let (dtype, value_bytes) = tensor.dtype();
            let offsets = [end, end + tensor.count() * value_bytes];
            end = offsets[1];
            let entry = json!({ "dtype": dtype, "shape": tensor.shape, "data_offsets": offsets });
            header.insert(tensor.name.clone(), entry);
            weight_map.insert(tensor.name.clone(), file_name.clone().into());
        }
        let header = Value::from(header).to_string();
        let mut file = File::create(folder.join(file_name)).unwrap();
        file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
        if is_hollow {
            file.set_len((8 + header.len() + end) as u64).unwrap();
        } else {
            shard.iter().for_each(|tensor| file.write_all(&tensor.noise(&mut noise_state)).unwrap());
        }
    }
    let index = json!({ "weight_map": weight_map });
    fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
}

/// The tiny DeepSeek V3, with these `sizes` and weights to match.
fn resized(sizes: Value, is_hollow: bool) -> Case {
    let case = Case::new("family_deepseek/deepseek-v3", "");
    let fp8 = json!({ "quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK] });
    case.edit_json("model/config.json", json!({ "quantization_config": fp8 }));
    case.edit_json("model/config.json", sizes);
    fs::remove_file(case.home.path("model/model.safetensors")).unwrap();
    let config = read_json(case.home.path("model/config.json"));
    write_shards(&case.home.path("model"), &tensors(&config), is_hollow);
    case
}

#[test]
fn deepseek_v3_is_planned_from_its_headers_with_its_published_size() {
    let sizes = json!({
        "vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8,
        "topk_group": 4, "max_position_embeddings": 163_840,
    });
    let case = resized(sizes, true);
    case.spec("quantization: q8_0");
    // A plan that read the 690 GB, or compared every tensor with every other, would exceed these caps.
    let plan = case.home.run_capped(&["plan", "jobs", "--json"]).json()["jobs"][0].take();
    // DeepSeek gives 671 billion parameters, without the prediction layer. At q8_0, each takes 8.5 bits.
    let billions = plan["engine_bytes"].as_f64().unwrap() * 8.0 / 8.5 / 1e9;
    assert_eq!(billions.round(), 671.0, "{plan}");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux tells a step's peak memory")]
fn compile_and_reference_take_no_more_memory_for_more_experts() {
    const STEPS: [&str; 3] = ["compile", "weights", "reference"];
    let peaks = |experts: usize| {
        let sizes = json!({
            "hidden_size": 256, "moe_intermediate_size": 256, "n_routed_experts": experts,
            "num_experts_per_tok": 4, "num_nextn_predict_layers": 0,
        });
        let case = resized(sizes, false);
        // Random weights know no English.
        case.untuned_spec("validate: {max_perplexity: 10000}");
        let report = case.home.build().json();
        STEPS.map(|name| {
            let step = list(&report["steps"]).iter().find(|step| step["name"] == name).unwrap();
            step["peak_memory_bytes"].as_u64().unwrap() >> 20
        })
    };
    // The compiler's buffers are full from 170 experts on. The further ones are 64 MiB in the checkpoint, and four
    // times that as floats.
    let (few, many) = (peaks(172), peaks(512));
    println!("peaks in MiB: {few:?} and {many:?}");
    for (step, (few, many)) in STEPS.iter().zip(few.into_iter().zip(many)) {
        assert!(many < few + 24, "{step} took {few} MiB, and then {many} MiB");
    }
}
