//! Two-layer checkpoints with seeded weights, as `transformers` would save them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::{Value, json, tokenizer};

#[derive(Clone)]
pub struct Tiny {
    pub config: Value,
    /// Each with its shape.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    /// The files beside the config and the weights.
    pub companions: BTreeMap<String, String>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl Tiny {
    pub fn llama() -> Self {
        Self::with(json!({}))
    }

    pub fn granite() -> Self {
        Self::of(super::expected("tiny")["granite"]["config"].clone())
    }

    /// A Llama with these keys of its config changed.
    pub fn with(changes: Value) -> Self {
        let mut config = super::expected("tiny")["llama"]["config"].clone();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Self::of(config)
    }

    pub fn of(config: Value) -> Self {
        let tensors = shapes(&config).into_iter().map(|(name, shape)| {
            let values = seeded(&name, shape.iter().product());
            (name, (shape, values))
        });
        let (tensors, companions) = (tensors.collect(), tokenizer::files());
        Self { config, tensors, companions, dtype: Dtype::F32, shards: 1 }
    }

    pub fn tensor(&mut self, name: &str) -> &mut [f32] {
        &mut self.tensors.get_mut(name).unwrap().1
    }

    /// Changes one of the JSON companions.
    pub fn edit(&mut self, file: &str, change: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_str(&self.companions[file]).unwrap();
        change(&mut value);
        self.companions.insert(file.into(), value.to_string());
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files: BTreeMap<String, Vec<u8>> =
            self.companions.iter().map(|(name, text)| (name.clone(), text.clone().into())).collect();
        files.insert("config.json".into(), self.config.to_string().into());
        let mut index = json!({ "weight_map": {} });
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            let tensors = self.tensors.iter().skip(shard).step_by(self.shards);
            let stored: Vec<_> =
                tensors.map(|(name, (shape, values))| (name, shape, self.bytes(values))).collect();
            let views = stored.iter().map(|(name, shape, bytes)| {
                index["weight_map"][name] = file.clone().into();
                (name, TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap())
            });
            let bytes = safetensors::serialize(views, None).unwrap();
            files.insert(file, bytes);
        }
        if self.shards > 1 {
            files.insert("model.safetensors.index.json".into(), index.to_string().into());
        }
        files
    }

    pub fn save(&self, folder: impl AsRef<Path>) {
        fs::create_dir_all(&folder).unwrap();
        for (name, bytes) in self.files() {
            fs::write(folder.as_ref().join(name), bytes).unwrap();
        }
    }

    /// With these sizes in its config, and a hole in the file where the weights would be.
    pub fn save_hollow(mut self, sizes: Value, folder: impl AsRef<Path>) {
        self.config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
        self.save(&folder);
        write_hollow(shapes(&self.config), "BF16", folder.as_ref());
    }

    fn bytes(&self, values: &[f32]) -> Vec<u8> {
        match self.dtype {
            Dtype::BF16 => values.iter().flat_map(|value| bf16::from_f32(*value).to_le_bytes()).collect(),
            Dtype::F16 => values.iter().flat_map(|value| f16::from_f32(*value).to_le_bytes()).collect(),
            _ => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        }
    }
}

/// As `seeded` in tests/expected/generate.py. Every value is exact in both 16-bit types.
fn seeded(name: &str, count: usize) -> Vec<f32> {
    let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
    let is_norm = name.contains("norm");
    let value = |index: u64| {
        let z = index.wrapping_add(seed).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        let unit = (z >> 56) as f32 / 128.0 - 1.0;
        if is_norm { 1.0 + (unit * 16.0).floor() / 64.0 } else { unit / 8.0 }
    };
    (0..count as u64).map(value).collect()
}

fn shapes(config: &Value) -> Vec<(String, Vec<usize>)> {
    let size = |key: &str| config[key].as_u64().map(|size| size as usize);
    let [vocabulary, hidden, width, layers, heads, kv_heads] = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    .map(|key| size(key).unwrap());
    let head = size("head_dim").unwrap_or(hidden / heads);

    let mut layer = vec![
        ("input_layernorm", vec![hidden]),
        ("post_attention_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![heads * head, hidden]),
        ("self_attn.k_proj", vec![kv_heads * head, hidden]),
        ("self_attn.v_proj", vec![kv_heads * head, hidden]),
        ("self_attn.o_proj", vec![hidden, heads * head]),
    ];
    layer.extend(match size("num_local_experts") {
        None => [
            ("mlp.gate_proj", vec![width, hidden]),
            ("mlp.up_proj", vec![width, hidden]),
            ("mlp.down_proj", vec![hidden, width]),
        ],
        Some(experts) => [
            ("block_sparse_moe.router.layer", vec![experts, hidden]),
            ("block_sparse_moe.input_linear", vec![experts, 2 * width, hidden]),
            ("block_sparse_moe.output_linear", vec![experts, hidden, width]),
        ],
    });
    let mut all = vec![
        ("model.embed_tokens.weight".into(), vec![vocabulary, hidden]),
        ("model.norm.weight".into(), vec![hidden]),
    ];
    if config["tie_word_embeddings"] != true {
        all.push(("lm_head.weight".into(), vec![vocabulary, hidden]));
    }
    for index in 0..layers {
        for (module, shape) in &layer {
            all.push((format!("model.layers.{index}.{module}.weight"), shape.clone()));
            let biased = |prefix, key: &str| module.starts_with(prefix) && config[key] == true;
            if biased("self_attn", "attention_bias") || biased("mlp", "mlp_bias") {
                all.push((format!("model.layers.{index}.{module}.bias"), vec![shape[0]]));
            }
        }
    }
    all
}

/// `dtype` has two bytes.
pub fn write_hollow(shapes: impl IntoIterator<Item = (String, Vec<usize>)>, dtype: &str, folder: &Path) {
    let mut end = 0;
    let table = shapes.into_iter().map(|(name, shape)| {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        (name, json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }))
    });
    let (table, path) = (table.collect::<Value>().to_string(), folder.join("model.safetensors"));
    fs::write(&path, [&table.len().to_le_bytes(), table.as_bytes()].concat()).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_len((8 + table.len() + end) as u64).unwrap();
}
