//! The splits of the embedded runtime, which are ggml's.

use enginery_artifact::Contents;
use enginery_compiler::Format;
use enginery_compiler::shard::{Misfit, Split};
use enginery_model::{Problem, Summary};
use enginery_runtime::{Load, llama};
use enginery_spec::{Hardware, Job};

use crate::aim::Aim;
use crate::layout::{Layouts, Need, Rank, Splitter};
use crate::load::{cache_bytes, load, memory};
use crate::serving::serving;

/// What a GPU's driver takes of it.
const CONTEXT_BYTES: u64 = 512 << 20;

/// Those whose tensor split is tested, as configs and as GGUFs name them. A ready GGUF may have no reference that would
/// show a wrong one, and BLOOM's does give wrong logits.
const BY_TENSOR: &str = "llama mistral mixtral qwen2 qwen3 qwen3_moe qwen3moe granite granitemoe glm glm4 chatglm phi3 gemma2 \
    gemma3 gemma3_text gpt2";

/// Whether ggml has a kernel of flash attention for heads of this size. Without one, attention falls to the CPU, and a tensor
/// split aborts. Sizes past 256 have further conditions, and Metal's do not matter, as a Mac has one GPU.
fn has_flash_attention(hardware: Hardware, head_size: usize) -> bool {
    match hardware {
        Hardware::Cuda | Hardware::Rocm => [40, 64, 72, 80, 96, 112, 128, 256].contains(&head_size),
        Hardware::Vulkan => head_size.is_multiple_of(8),
        _ => true,
    }
}

struct Ggml<'a> {
    job: &'a Job,
    hardware: Hardware,
    contents: &'a Contents,
    load: Load,
}

/// For each stage.
fn needs(
    job: &Job,
    hardware: Hardware,
    (model, load): (&Summary, Load),
    split: &Split,
    bytes: u64,
) -> Vec<Need> {
    let cache = if model.embedding.is_some() { 0 } else { cache_bytes(model, load, load.cells()) };
    let buffers = memory(model, 0, load).1.saturating_sub(cache);
    let own =
        if hardware == Hardware::Cpu { serving(job, model, load).prefix_cache_bytes } else { CONTEXT_BYTES };
    let need = |layers: usize| {
        let share = |all: u64| {
            (u128::from(all) * layers as u128 / (model.layers.max(1) * split.tensor) as u128) as u64
        };
        Need {
            weights_bytes: share(bytes),
            kv_cache_bytes: share(cache),
            buffers_bytes: buffers.saturating_add(own),
        }
    };
    split.stage_sizes(model.layers).into_iter().map(need).collect()
}

/// Of each device, for weights of this size.
pub fn least_memory(job: &Job, hardware: Hardware, model: &Summary, bytes: u64) -> u64 {
    let all = needs(
        job,
        hardware,
        (model, load(job, model, "", &mut Vec::new())),
        &job.split(Split::default()),
        bytes,
    );
    all.into_iter().map(Need::total).max().unwrap_or_default()
}

/// The largest weights that fit on devices with this much memory.
pub fn room(job: &Job, hardware: Hardware, model: &Summary, memory: u64) -> u64 {
    let fits = |bytes: &u64| least_memory(job, hardware, model, *bytes) <= memory;
    (0..60).rev().fold(0, |room, bit| Some(room | 1 << bit).filter(fits).unwrap_or(room))
}

impl Splitter for Ggml<'_> {
    fn misfits(&self, split: &Split) -> Vec<Misfit> {
        let (model, by_tensor) = (&self.contents.summary, split.tensor > 1);
        let (most, heads) = (llama::MAX_RANKS, model.kv_heads);
        let field = if by_tensor { "tensor" } else { "pipeline" };
        let name = &self.contents.precision.weights;
        let format = serde_json::from_value::<Format>(name.as_str().into()).ok();
        let rows = [model.heads * model.head_size, model.feed_forward];
        let all = [
            (
                "tensor",
                by_tensor
                    && model.embedding.is_none()
                    && !BY_TENSOR.split(' ').any(|family| family == model.family),
                format!("the tensors of a {} model are not known to split rightly", model.family),
            ),
            (
                "expert",
                split.expert > 1,
                "the embedded runtime has no expert split; its tensor split divides each expert".into(),
            ),
            (
                "virtual_pipeline",
                split.virtual_pipeline > 1,
                "the embedded runtime has no virtual stages".into(),
            ),
            (
                "pipeline",
                by_tensor && split.pipeline > 1,
                "the embedded runtime splits tensors or layers, not both".into(),
            ),
            (
                field,
                split.tensor.max(split.pipeline) > most,
                format!("the embedded runtime has at most {most} ranks"),
            ),
            (field, split.world() > 1 && model.embedding.is_some(), "an embedding model is not split".into()),
            (
                "tensor",
                split.tensor > heads.max(1),
                format!("{heads} KV heads would leave ranks without attention"),
            ),
            (
                "tensor",
                by_tensor && format.is_some_and(|format| rows.contains(&format.block_weights())),
                format!("some rows are a single block of {name}, which ggml cannot split"),
            ),
            (
                "tensor",
                by_tensor && !self.job.adapters.is_empty(),
                "`serve.adapters` cannot be split by tensor".into(),
            ),
            (
                "tensor",
                by_tensor && self.load.flash_attention_fixed() == Some(false),
                "that needs flash attention, which `serve.flash_attention` or a float32 KV cache rules out"
                    .into(),
            ),
            (
                "tensor",
                by_tensor && !has_flash_attention(self.hardware, model.head_size),
                format!(
                    "that needs flash attention, which ggml lacks on {} for heads of size {}",
                    self.hardware, model.head_size
                ),
            ),
        ];
        let mut all: Vec<_> = all
            .into_iter()
            .filter(|(_, holds, _)| *holds)
            .map(|(field, _, cause)| Misfit { field, cause })
            .collect();
        all.dedup_by_key(|misfit| misfit.field);
        all.extend(split.stage_misfit(model.layers).filter(|_| all.is_empty()));
        all
    }

    fn needs(&self, split: &Split) -> Vec<Need> {
        needs(self.job, self.hardware, (&self.contents.summary, self.load), split, self.contents.bytes)
    }

    fn way_out(&self, split: &Split) -> Option<String> {
        let by_layers = Split { pipeline: split.tensor * split.pipeline * split.expert, ..Split::default() };
        (split.tensor > 1 && self.misfits(&by_layers).is_empty())
            .then(|| format!("set `parallelism: {{pipeline: {}}}`", by_layers.pipeline))
    }
}

pub fn layout(
    job: &Job,
    aim: &Aim,
    contents: &Contents,
    load: Load,
    warnings: &mut Vec<String>,
) -> Result<(Split, Vec<Rank>), Vec<Problem>> {
    let ggml = Ggml { job, hardware: aim.hardware, contents, load };
    let (split, ranks) =
        Layouts { job, aim, layers: contents.summary.layers, splitter: &ggml }.choose(Split::default())?;
    let fits_one = aim.memory.is_some_and(|memory| ggml.needs(&Split::default())[0].total() <= memory);
    let why = match aim.hardware {
        _ if split.world() == 1 => None,
        Hardware::Cpu => {
            Some("on a CPU, the ranks share the same processors and memory, and talk over loopback")
        }
        _ if split.pipeline > 1 && fits_one => {
            Some("the stages take turns, and the engine fits on one device")
        }
        _ if split.tensor > 1 && contents.bytes < 2 << 30 => {
            Some("the ranks of so small an engine mostly wait for each other")
        }
        _ => None,
    };
    warnings.extend(why.map(|why| format!("the split will only be slower than one device: {why}")));
    let has_flash = load.flash_attention_fixed() != Some(false)
        && has_flash_attention(aim.hardware, contents.summary.head_size);
    let has_prefixes = serving(job, &contents.summary, load).prefix_cache_bytes > 0;
    if aim.hardware != Hardware::Cpu && has_prefixes && !has_flash {
        let cause =
            "on a GPU without flash attention, the prefix cache is copied channel by channel, which is slow";
        warnings.push(format!("{cause}; `serve.prefix_cache: 0` turns it off"));
    }
    Ok((split, ranks))
}
