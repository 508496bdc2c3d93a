//! Megatron's checkpoint, as the launch command would have it loaded.

use std::path::Path;

use enginery_model::header::Stored;
use enginery_model::{Part, Result, Role};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::ranks::{Held, Ranks, Table, damaged, describe, part};

struct Arguments<'a>(&'a [String]);

impl Arguments<'_> {
    fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|word| word.strip_prefix("--") == Some(flag))
    }

    fn text(&self, flag: &str) -> Option<&str> {
        self.0.windows(2).find(|pair| pair[0].strip_prefix("--") == Some(flag)).map(|pair| pair[1].as_str())
    }

    fn number(&self, flag: &str) -> Value {
        self.text(flag).and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    fn sizes(&self, flag: &str) -> Vec<usize> {
        let all = self.text(flag).into_iter().flat_map(|list| list.split(','));
        all.filter_map(|size| size.parse().ok().filter(|size| *size <= 1 << 22)).collect()
    }

    fn size(&self, flag: &str) -> Option<usize> {
        self.sizes(flag).pop().filter(|size| *size > 0)
    }

    /// The config of `transformers` that says the same.
    fn config(&self) -> Value {
        let families = [
            ("use-glm-rope", "glm"),
            ("num-experts", "mixtral"),
            ("qk-layernorm", "qwen3"),
            ("add-qkv-bias", "qwen2"),
        ];
        let groups =
            if self.has("group-query-attention") { "num-query-groups" } else { "num-attention-heads" };
        let scaling = self.text("rope-scaling-type").map(|kind| {
            json!({
                "rope_type": kind, "factor": self.number("rope-scaling-factor"),
                "low_freq_factor": self.number("low-freq-factor"), "high_freq_factor": self.number("high-freq-factor"),
                "original_max_position_embeddings": self.number("original-max-position-embeddings"),
            })
        });
        json!({
            "model_type": families.into_iter().find(|(flag, _)| self.has(flag)).map_or("llama", |(_, family)| family),
            "vocab_size": self.number("vocab-size"), "hidden_size": self.number("hidden-size"),
            "intermediate_size": self.number("ffn-hidden-size"),
            "num_hidden_layers": self.size("num-layers").map(|all| all.saturating_sub(self.sizes("noop-layers").len())),
            "num_attention_heads": self.number("num-attention-heads"), "num_key_value_heads": self.number(groups),
            "head_dim": self.number("kv-channels"), "max_position_embeddings": self.number("max-position-embeddings"),
            "rms_norm_eps": self.number("norm-epsilon"), "rope_theta": self.number("rotary-base"), "rope_scaling": scaling,
            "partial_rotary_factor": self.number("rotary-percent").as_f64().unwrap_or(1.0),
            "attention_bias": self.has("add-qkv-bias"), "tie_word_embeddings": !self.has("untie-embeddings-and-output-weights"),
            "num_local_experts": self.number("num-experts"), "num_experts_per_tok": self.number("moe-router-topk"),
        })
    }
}

pub fn read(folder: &Path, arguments: &[String]) -> Result<Ranks> {
    let arguments = Arguments(arguments);
    let [tensor, pipeline, expert] = ["tensor", "pipeline", "expert"]
        .map(|kind| arguments.size(&format!("{kind}-model-parallel-size")).unwrap_or(1));
    let is_sound = arguments.has("swiglu")
        && arguments.has("disable-bias-linear")
        && arguments.text("normalization") == Some("RMSNorm")
        && arguments.text("position-embedding-type") == Some("rope")
        && arguments.size("nproc_per_node") == Some(tensor * pipeline * expert);
    if !is_sound {
        return Err(damaged(
            "the launch command has ranks or a kind of layer that do not suit the model".into(),
        )
        .into());
    }
    let dtype =
        [("fp16", Dtype::F16), ("bf16", Dtype::BF16)].into_iter().find(|(flag, _)| arguments.has(flag));
    let dtype = dtype.map_or(Dtype::F32, |(_, dtype)| dtype);
    let mut ranks = Ranks::new(describe(arguments.config())?, dtype);

    let (noops, mut sizes) = (arguments.sizes("noop-layers"), arguments.sizes("num-layer-list"));
    let per_stage = (ranks.model.layers + noops.len()) / pipeline;
    let per_run = arguments.size("num-layers-per-virtual-pipeline-stage");
    let runs = per_run.map_or(1, |size| per_stage / size);
    sizes.resize(pipeline * runs, per_run.unwrap_or(per_stage));
    for index in 0..tensor * pipeline * expert {
        let (share, stage, experts) =
            ((index % tensor, tensor), index / tensor / expert, (index / tensor % expert, expert));
        let number =
            |(index, count): (usize, usize)| if count > 1 { format!("_{index:03}") } else { String::new() };
        let file = format!(
            "iter_0000001/mp_rank_{:02}{}{}/model_optim_rng.pt",
            share.0,
            number((stage, pipeline)),
            number(experts)
        );
        let table = Table::open(folder, &file)?;
        let mut own = Rank { ranks: &mut ranks, table, arguments: &arguments, dtype, share, experts };
        for run in 0..runs {
            let (root, at) = (
                if per_run.is_some() { format!("model{run}") } else { "model".into() },
                run * pipeline + stage,
            );
            let start: usize = sizes[..at].iter().sum();
            for place in (start..start + sizes[at]).filter(|place| !noops.contains(place)) {
                let layer = place - noops.iter().filter(|noop| **noop < place).count();
                own.layer(&format!("{root}.decoder.layers.{}", place - start), layer)?;
            }
            if at == 0 {
                own.vocabulary(&format!("{root}.embedding.word_embeddings.weight"), Role::Embedding)?;
            }
            if at + 1 == sizes.len() {
                own.copied(&format!("{root}.decoder.final_layernorm.weight"), Role::FinalNorm)?;
                if pipeline > 1 || !own.ranks.model.tied_head {
                    own.vocabulary(&format!("{root}.output_layer.weight"), own.ranks.model.head())?;
                }
            }
        }
        own.table.finish()?;
    }
    Ok(ranks)
}

struct Rank<'a> {
    ranks: &'a mut Ranks,
    table: Table,
    arguments: &'a Arguments<'a>,
    dtype: Dtype,
    /// Its index among the tensor ranks, and their number; and the same among the expert ranks.
    share: (usize, usize),
    experts: (usize, usize),
}

impl Rank<'_> {
    fn copied(&mut self, name: &str, role: Role) -> Result<()> {
        let (rows, columns) = self.ranks.size(role);
        let shape = if role.is_vector() { vec![rows] } else { vec![rows, columns] };
        self.ranks.add_whole(role, &self.table.floats(name, self.dtype, &shape)?);
        Ok(())
    }

    fn vocabulary(&mut self, name: &str, role: Role) -> Result<()> {
        let (padded, hidden) =
            (self.arguments.size("padded-vocab-size").unwrap_or(0), self.ranks.model.hidden);
        let rows = part(padded, self.share.0, self.share.1);
        let held = self.table.floats(name, self.dtype, &[rows.len(), hidden])?;
        self.ranks.add(role, (&held, 0), rows, 0..hidden);
        Ok(())
    }

    fn layer(&mut self, prefix: &str, layer: usize) -> Result<()> {
        let (name, role) = (|rest: &str| format!("{prefix}.{rest}"), |part| Role::Weight { layer, part });
        let (model, share, dtype) = (self.ranks.model.clone(), self.share, self.dtype);
        let fuses = self.arguments.text("transformer-impl") == Some("transformer_engine");
        let norm =
            if fuses { "self_attention.linear_qkv.layer_norm_weight" } else { "input_layernorm.weight" };
        self.copied(&name(norm), role(Part::AttentionNorm))?;
        let norm = if fuses && model.experts.is_none() {
            "mlp.linear_fc1.layer_norm_weight"
        } else {
            "pre_mlp_layernorm.weight"
        };
        self.copied(&name(norm), role(Part::FeedForwardNorm))?;
        if model.head_norms {
            self.copied(&name("self_attention.q_layernorm.weight"), role(Part::QueryNorm))?;
            self.copied(&name("self_attention.k_layernorm.weight"), role(Part::KeyNorm))?;
        }

        let (hidden, rows) = (model.hidden, (model.heads + 2 * model.kv_heads) * model.head_size / share.1);
        let held = self.table.floats(&name("self_attention.linear_qkv.weight"), dtype, &[rows, hidden])?;
        self.by_group(Part::PROJECTIONS.map(role), &held);
        if model.attention_bias {
            let held = self.table.floats(&name("self_attention.linear_qkv.bias"), dtype, &[rows])?;
            self.by_group(Part::PROJECTIONS.map(|part| Role::Bias { layer, part }), &held);
        }
        let shape = [hidden, model.heads * model.head_size / share.1];
        let held = self.table.floats(&name("self_attention.linear_proj.weight"), dtype, &shape)?;
        self.ranks.add_columns(role(Part::Output), (&held, 0), share);

        let Some(experts) = model.experts else {
            let pair = self.pair(&name("mlp"))?;
            self.feed_forward(&role, pair);
            return Ok(());
        };
        self.copied(&name("mlp.router.weight"), role(Part::Router))?;
        let own = part(experts.count, self.experts.0, self.experts.1);
        let pairs = match self.arguments.has("moe-grouped-gemm") {
            true => self.grouped(&name("mlp.experts"), own.len()),
            false => (0..own.len())
                .map(|index| self.pair(&name(&format!("mlp.experts.local_experts.{index}"))))
                .collect(),
        };
        own.zip(pairs?)
            .for_each(|(expert, pair)| self.feed_forward(&|part| Role::Expert { layer, part, expert }, pair));
        Ok(())
    }

    /// Each KV head's queries, then its key, then its value.
    fn by_group(&mut self, roles: [Role; 3], held: &Held) {
        let groups = self.ranks.model.kv_heads;
        part(groups, self.share.0, self.share.1)
            .fold(0, |first, group| self.ranks.add_rows(&roles, (held, first), (group, groups)));
    }

    fn widths(&self) -> (usize, usize) {
        (self.ranks.model.hidden, self.ranks.model.feed_forward / self.share.1)
    }

    fn pair(&mut self, module: &str) -> Result<[Held; 2]> {
        let (hidden, width) = self.widths();
        Ok([
            self.table.floats(&format!("{module}.linear_fc1.weight"), self.dtype, &[2 * width, hidden])?,
            self.table.floats(&format!("{module}.linear_fc2.weight"), self.dtype, &[hidden, width])?,
        ])
    }

    /// Each expert's matrices lie in turn, as inputs by outputs.
    fn grouped(&mut self, module: &str, count: usize) -> Result<Vec<[Held; 2]>> {
        let ((hidden, width), names) =
            (self.widths(), [1, 2].map(|number| format!("{module}.weight{number}")));
        let first = self.table.take(&names[0], self.dtype, &[hidden, count * 2 * width])?;
        let second = self.table.take(&names[1], self.dtype, &[count * width, hidden])?;
        let one = |name: &str, all: &Stored, shape: [usize; 2], index: usize| {
            let offset = all.offset + (index * shape[0] * shape[1] * self.dtype.bitsize() / 8) as u64;
            self.table.held(name, Stored { shape: shape.into(), offset, ..all.clone() }.flipped())
        };
        let pair = |index| {
            [
                one(&names[0], &first, [hidden, 2 * width], index),
                one(&names[1], &second, [width, hidden], index),
            ]
        };
        Ok((0..count).map(pair).collect())
    }

    fn feed_forward(&mut self, role: &dyn Fn(Part) -> Role, [first, second]: [Held; 2]) {
        self.ranks.add_rows(&[Part::Gate, Part::Up].map(role), (&first, 0), self.share);
        self.ranks.add_columns(role(Part::Down), (&second, 0), self.share);
    }
}
