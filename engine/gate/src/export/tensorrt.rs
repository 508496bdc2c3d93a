//! TensorRT-LLM's checkpoint, as its builder would take it from `config.json`.

use std::path::Path;
use std::sync::Arc;

use enginery_model::files::CONFIG;
use enginery_model::{Files, Part, Result, Role};
use enginery_reference::{Numbers, Rounding, Scale};
use safetensors::Dtype::{self, F32, I8};
use serde_json::{Value, json};

use super::ranks::{FP8_BITS, Held, Ranks, Table, damaged, describe, dtype, part};

pub fn read(folder: &Path) -> Result<Ranks> {
    let config = Value::from(Files::in_folder(folder)?.object(CONFIG)?);
    let size =
        |value: &Value| value.as_u64().filter(|size| (1..=1 << 21).contains(size)).map(|size| size as usize);
    let [world, tensor, pipeline, expert] = ["world_size", "tp_size", "pp_size", "moe_ep_size"]
        .map(|key| size(&config["mapping"][key]).unwrap_or(1));
    let has_experts = config["moe"].is_object();
    let known = [
        ("position_embedding_type", json!("rope_gpt_neox")),
        ("hidden_act", json!(if has_experts { "swiglu" } else { "silu" })),
    ];
    let is_sound = world == tensor * pipeline
        && size(&config["mapping"]["moe_tp_size"]).is_some_and(|size| size * expert == tensor)
        && known.iter().all(|(key, value)| config[key] == *value)
        && (!has_experts || config["moe"]["normalization_mode"] == 1);
    if !is_sound {
        return Err(damaged(format!(
            "{CONFIG} has a mapping or a kind of layer that does not suit the model"
        ))
        .into());
    }
    let model = describe(json!({
        "model_type": if has_experts { "mixtral" } else { "llama" },
        "vocab_size": config["vocab_size"], "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"], "num_hidden_layers": config["num_hidden_layers"],
        "num_attention_heads": config["num_attention_heads"], "head_dim": config["head_size"],
        "num_key_value_heads": size(&config["num_key_value_heads"]).map(|heads| heads.max(tensor)),
        "max_position_embeddings": config["max_position_embeddings"], "rms_norm_eps": config["norm_epsilon"],
        "rope_theta": config["rotary_base"], "rope_scaling": config["rotary_scaling"],
        "num_local_experts": config["moe"]["num_experts"], "num_experts_per_tok": config["moe"]["top_k"],
    }))?;
    let (layers, dtype) = (model.layers, dtype(&config["dtype"])?);
    let mut ranks = Ranks::new(model, dtype);
    for rank in 0..world {
        let (stage, table) = (rank / tensor, Table::open(folder, &format!("rank{rank}.safetensors"))?);
        let mut own =
            Rank { ranks: &mut ranks, table, config: &config, dtype, share: (rank % tensor, tensor), expert };
        let start = |stage: usize| stage * (layers / pipeline) + stage.min(layers % pipeline);
        for layer in start(stage)..start(stage + 1) {
            own.layer(&format!("transformer.layers.{}", layer - start(stage)), layer)?;
        }
        if stage == 0 {
            own.embedding()?;
        }
        if stage + 1 == pipeline {
            own.head()?;
        }
        own.table.finish()?;
    }
    Ok(ranks)
}

struct Rank<'a> {
    ranks: &'a mut Ranks,
    table: Table,
    config: &'a Value,
    dtype: Dtype,
    /// Its index among the tensor ranks, and their number.
    share: (usize, usize),
    /// Into how many shares the experts go.
    expert: usize,
}

impl Rank<'_> {
    fn copied(&mut self, module: &str, role: Role, dtype: Dtype) -> Result<()> {
        let (rows, columns) = self.ranks.size(role);
        let shape = if role.is_vector() { vec![rows] } else { vec![rows, columns] };
        self.ranks.add_whole(role, &self.table.floats(&format!("{module}.weight"), dtype, &shape)?);
        Ok(())
    }

    fn vocabulary(&self) -> std::ops::Range<usize> {
        part(self.ranks.model.vocabulary.next_multiple_of(self.share.1), self.share.0, self.share.1)
    }

    fn embedding(&mut self) -> Result<()> {
        let (module, (vocabulary, hidden)) =
            ("transformer.vocab_embedding", self.ranks.size(Role::Embedding));
        let (rows, columns) = match self.config["embedding_sharding_dim"] == 1 {
            _ if self.config["use_parallel_embedding"] != true => {
                return self.copied(module, Role::Embedding, self.dtype);
            }
            true => (0..vocabulary, part(hidden, self.share.0, self.share.1)),
            false => (self.vocabulary(), 0..hidden),
        };
        let held =
            self.table.floats(&format!("{module}.weight"), self.dtype, &[rows.len(), columns.len()])?;
        self.ranks.add(Role::Embedding, (&held, 0), rows, columns);
        Ok(())
    }

    fn head(&mut self) -> Result<()> {
        self.copied("transformer.ln_f", Role::FinalNorm, self.dtype)?;
        let (rows, hidden) = (self.vocabulary(), self.ranks.model.hidden);
        let held = match self.config["quantization"]["exclude_modules"].as_array() {
            Some(excluded) if !excluded.contains(&json!("lm_head")) => {
                self.linear("lm_head", &[rows.len(), hidden], "")?
            }
            _ => self.table.floats("lm_head.weight", self.dtype, &[rows.len(), hidden])?,
        };
        self.ranks.add(Role::Head, (&held, 0), rows, 0..hidden);
        Ok(())
    }

    fn layer(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let (name, role) = (|module: &str| format!("{prefix}.{module}"), |part| Role::Weight { layer, part });
        let (share, model) = (self.share, self.ranks.model.clone());
        let (hidden, width) = (model.hidden, model.heads * model.head_size / share.1);
        self.copied(&name("input_layernorm"), role(Part::AttentionNorm), self.dtype)?;
        self.copied(&name("post_layernorm"), role(Part::FeedForwardNorm), self.dtype)?;
        let rows = width + 2 * model.kv_heads * model.head_size / share.1;
        let held =
            self.linear(&name("attention.qkv"), &[rows, hidden], &name("input_layernorm.scale_to_int"))?;
        self.ranks.add_rows(&Part::PROJECTIONS.map(role), (&held, 0), share);
        let scale = name("attention.quantization_scaling_factor");
        let held = self.linear(&name("attention.dense"), &[hidden, width], &scale)?;
        self.ranks.add_columns(role(Part::Output), (&held, 0), share);
        if let Some(kind) = self.config["quantization"]["kv_cache_quant_algo"].as_str() {
            let numbers = if kind == "FP8" { Numbers::Fp8 } else { Numbers::Int8 };
            let scale = self.table.values(&name("attention.kv_cache_scaling_factor"), F32, &[1])?[0];
            let rounding = Rounding { numbers, scale: Scale::Static(scale * numbers.largest()) };
            [Part::Key, Part::Value]
                .into_iter()
                .try_for_each(|part| self.ranks.add_cache(layer, part, rounding))?;
        }

        let Some(experts) = model.experts else {
            let width = model.feed_forward / share.1;
            // Its `gate` is what others call the up projection.
            let fc = self.linear(&name("mlp.fc"), &[width, hidden], &name("post_layernorm.scale_to_int"))?;
            let gate = self.sharing_input(&name("mlp.gate"), &[width, hidden], &fc)?;
            self.ranks.add_rows(&[role(Part::Gate)], (&fc, 0), share);
            self.ranks.add_rows(&[role(Part::Up)], (&gate, 0), share);
            let held =
                self.linear(&name("mlp.proj"), &[hidden, width], &name("mlp.quantization_scaling_factor"))?;
            self.ranks.add_columns(role(Part::Down), (&held, 0), share);
            return Ok(());
        };
        self.copied(&name("mlp.router"), role(Part::Router), F32)?;
        let (own, share) = (
            part(experts.count, share.0 % self.expert, self.expert),
            (share.0 / self.expert, share.1 / self.expert),
        );
        let width = model.feed_forward / share.1;
        let fc = self.linear(&name("mlp.fc"), &[own.len(), 2 * width, hidden], "")?;
        let proj = self.linear(&name("mlp.proj"), &[own.len(), hidden, width], "")?;
        for (index, expert) in own.enumerate() {
            let role = |part| Role::Expert { layer, part, expert };
            self.ranks.add_rows(&[Part::Up, Part::Gate].map(role), (&fc, index * 2 * width), share);
            self.ranks.add_columns(role(Part::Down), (&proj, index * hidden), share);
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        self.config["quantization"]["quant_algo"].as_str().unwrap_or_default().into()
    }

    fn sharing_input(&mut self, module: &str, shape: &[usize], other: &Held) -> Result<Held> {
        match other.input.filter(|_| self.algorithm().starts_with("W8A8")) {
            Some(input) => self.smoothed(module, shape, input),
            None => self.linear(module, shape, ""),
        }
    }

    /// Under SmoothQuant, the tensor `to_int` scales the input.
    fn linear(&mut self, module: &str, shape: &[usize], to_int: &str) -> Result<Held> {
        let (name, dtype) = (|field: &str| format!("{module}.{field}"), self.dtype);
        let [ref stack @ .., rows, columns] = *shape else { unreachable!("it is a matrix") };
        let stacked = |own: &[usize]| [stack, own].concat();
        let by_row = |held: Held, scales: Vec<f32>, per_scale: usize| {
            held.changed(columns, move |row, values| {
                values.iter_mut().for_each(|x| *x *= scales[row / per_scale]);
                Ok(())
            })
        };
        Ok(match self.algorithm().as_str() {
            "" => self.table.floats(&name("weight"), dtype, shape)?,
            "W8A16" if self.config["disable_weight_only_quant_plugin"] == true => {
                let levels = self.table.take(&name("weight"), I8, &[columns, rows])?.flipped();
                let scales = self.table.values(&name("per_channel_scale"), dtype, &[rows])?;
                Held { bits: Some(8), ..by_row(self.table.held(&name("weight"), levels), scales, 1) }
            }
            // The loader rounds each row of this rank.
            algorithm @ ("W8A16" | "W4A16") => {
                let (bits, floats) = (
                    if algorithm == "W8A16" { 8 } else { 4 },
                    self.table.floats(&name("weight"), dtype, shape)?,
                );
                let half = (1 << (bits - 1)) as f32;
                let rounded = floats.changed(columns, move |_, values| {
                    let step = values.iter().fold(f32::MIN_POSITIVE, |peak, x| peak.max(x.abs())) / half;
                    values.iter_mut().for_each(|x| *x = (*x / step).round().clamp(-half, half - 1.0) * step);
                    Ok(())
                });
                Held { bits: Some(bits), ..rounded }
            }
            "W4A16_AWQ" => {
                let size = self.config["quantization"]["group_size"].as_u64().unwrap_or(128).max(1) as usize;
                let groups = columns.div_ceil(size);
                let bytes = self.table.take(&name("weight"), I8, &stacked(&[rows / 2, columns]))?;
                let scales =
                    self.table.take(&name("weights_scaling_factor"), F32, &stacked(&[rows, groups]))?;
                let inputs =
                    self.table.values(&name("prequant_scaling_factor"), dtype, &stacked(&[columns]))?;
                let name = self.table.held(&name("weight"), bytes.clone()).name;
                let read = move |first: usize, out: &mut [f32]| {
                    let count = out.len() / columns;
                    let pairs = bytes.rows(first / 2, ((first + count).div_ceil(2) - first / 2) * columns)?;
                    let scales = scales.rows(first, count * groups)?;
                    for ((row, values), scales) in
                        (first..).zip(out.chunks_mut(columns)).zip(scales.chunks(groups))
                    {
                        let pair = pairs[(row / 2 - first / 2) * columns..].iter().zip(&inputs[..columns]);
                        for (column, (value, (byte, input))) in values.iter_mut().zip(pair).enumerate() {
                            let level = (*byte as i8) << (4 * (1 - row % 2)) >> 4;
                            *value = f32::from(level) * scales[column / size] * input;
                        }
                    }
                    Ok(())
                };
                Held { name, read: Arc::new(read), bits: Some(4), input: None }
            }
            "FP8" => {
                let levels = self.table.floats(&name("weight"), Dtype::F8_E4M3, shape)?;
                let scales = self.table.values(&name("weights_scaling_factor"), F32, &stacked(&[1]))?;
                let input = self.table.values(&name("activation_scaling_factor"), F32, &[1])?[0];
                let input = Rounding { numbers: Numbers::Fp8, scale: Scale::Static(448.0 * input) };
                Held { bits: Some(FP8_BITS), input: Some(input), ..by_row(levels, scales, rows) }
            }
            algorithm
                if algorithm.starts_with("W8A8_SQ") && algorithm.ends_with("PLUGIN") && stack.is_empty() =>
            {
                let per_token = algorithm.contains("PER_TOKEN");
                let is_stored = !per_token || to_int.ends_with("scale_to_int");
                let inverse = if is_stored { self.table.values(to_int, F32, &[1])?[0] } else { 1.0 };
                let scale = if per_token { Scale::Token } else { Scale::Static(127.0 / inverse) };
                self.smoothed(module, shape, Rounding { numbers: Numbers::Int8, scale })?
            }
            other => return Err(damaged(format!("{CONFIG} has the algorithm `{other:.100}`")).into()),
        })
    }

    fn smoothed(&mut self, module: &str, shape: &[usize], input: Rounding) -> Result<Held> {
        let (name, rows, columns) = (|field: &str| format!("{module}.{field}"), shape[0], shape[1]);
        let count =
            if self.algorithm().contains("PER_CHANNEL") || module.ends_with("qkv") { rows } else { 1 };
        let scales = self.table.values(&name("per_channel_scale"), F32, &[1, count])?;
        // Static scales of channels have the input's in them, and lack the output's.
        let rest = match input.scale {
            Scale::Static(peak) => self.table.values(&name("act_scale"), F32, &[1, 1])?[0] * 127.0 / peak,
            _ => 1.0,
        };
        if (module.ends_with("dense") || module.ends_with("proj"))
            && self.table.values(&name("smoother"), F32, &[1, columns])?.iter().any(|factor| *factor != 1.0)
        {
            return Err(damaged(format!("`{}` would smooth a second time", name("smoother"))).into());
        }
        let levels = self.table.floats(&name("weight"), I8, shape)?;
        let held = levels.changed(columns, move |row, values| {
            values.iter_mut().for_each(|x| *x *= rest * scales[row % count]);
            Ok(())
        });
        Ok(Held { bits: Some(8), input: Some(input), ..held })
    }
}
