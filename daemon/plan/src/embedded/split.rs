//! The splits that ggml can run, and the memory that they take.

use enginery_artifact::EngineContents;
use enginery_compiler::Format;
use enginery_compiler::shard::{Split, SplitError};
use enginery_model::{Problem, Summary};
use enginery_runtime::Load;
use enginery_runtime::llama::MAX_RANKS;
use enginery_spec::{Hardware, Job};

use super::host_experts::HostExperts;
use crate::cache_memory::kv_cache_bytes;
use crate::load::choose_load;
use crate::memory::{PROCESS_BYTES, estimate_memory};
use crate::serving::{draft_cache_memory, embedded_serving, saved_memory};
use crate::split::{ChosenSplit, RankMemory, SplitPlanner, SplitRules, parallelism_hint};
use crate::target::ResolvedTarget;

/// What the driver takes of a GPU's memory.
const DRIVER_BYTES: u64 = 512 << 20;
/// If an engine is smaller than this, the ranks of a tensor split spend most of their time waiting for each other.
const MIN_TENSOR_SPLIT_BYTES: u64 = 2 << 30;

/// The families whose tensor split is tested, as configs and as GGUFs name them. A ready GGUF may have no reference
/// that would reveal a wrong split, and a tensor split of BLOOM does give wrong logits. So would one of
/// gpt-oss, because ggml copies a graph for the ranks before the runtime corrects its rotary frequencies.
const TENSOR_SPLIT_FAMILIES: [&str; 17] = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3moe",
    "granite",
    "granitemoe",
    "glm",
    "glm4",
    "chatglm",
    "phi3",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
];

pub fn choose_split(
    job: &Job,
    target: &ResolvedTarget,
    contents: &EngineContents,
    load: Load,
    warnings: &mut Vec<String>,
) -> Result<(ChosenSplit, HostExperts), Vec<Problem>> {
    let model = &contents.summary;
    let whole = stage_memory(job, target.hardware, model, load, &Split::default(), contents.bytes)[0];
    let host_experts = HostExperts::choose(job, target, contents, whole).map_err(|problem| vec![problem])?;
    let rules = GgmlRules { job, hardware: target.hardware, contents, load, host_experts };
    let chosen = SplitPlanner { job, target, layers: model.layers, rules: &rules }.choose(Split::default())?;
    if let Some(reason) = rules.slowdown_reason(&chosen.split, target.device_memory) {
        warnings.push(format!("the split will only be slower than one device: {reason}"));
    }
    let uses_flash_attention =
        load.fixed_flash_attention() != Some(false) && has_flash_attention(target.hardware, model.head_size);
    let has_prefix_cache = embedded_serving(job, model, load).prefix_cache_bytes > 0;
    if target.hardware != Hardware::Cpu && has_prefix_cache && !uses_flash_attention {
        let cause =
            "on a GPU without flash attention, the prefix cache is copied channel by channel, which is slow";
        warnings.push(format!("{cause}; `serve.prefix_cache: 0` turns it off"));
    }
    Ok((chosen, host_experts))
}

/// Returns the memory that each device needs for weights of this size, under the spec's own split.
pub fn device_memory_for(job: &Job, hardware: Hardware, model: &Summary, weights_bytes: u64) -> u64 {
    // The type of the weights is not chosen yet, so its name is empty. The warnings are dropped, because the plan
    // chooses the load again.
    let load = choose_load(job, model, "", &mut Vec::new());
    let stages = stage_memory(job, hardware, model, load, &job.split(Split::default()), weights_bytes);
    stages.into_iter().map(RankMemory::total).max().unwrap_or_default()
}

/// Returns the size of the largest weights that fit on devices with this much memory.
pub fn largest_weights_within(job: &Job, hardware: Hardware, model: &Summary, device_memory: u64) -> u64 {
    // This is a binary search, which settles one bit of the result at a time.
    let mut largest = 0;
    for bit in (0..60).rev() {
        let candidate = largest | 1 << bit;
        if device_memory_for(job, hardware, model, candidate) <= device_memory {
            largest = candidate;
        }
    }
    largest
}

fn stage_memory(
    job: &Job,
    hardware: Hardware,
    model: &Summary,
    load: Load,
    split: &Split,
    weights_bytes: u64,
) -> Vec<RankMemory> {
    let cache_bytes = if model.embedding.is_some() { 0 } else { kv_cache_bytes(model, load) };
    // Without the weights and the KV cache, the estimate leaves the buffers that each rank needs in full.
    let estimate = estimate_memory(model, 0, load);
    let compute_bytes =
        estimate.serve_bytes.saturating_sub(cache_bytes).saturating_sub(estimate.overhead_bytes);
    let overhead_bytes = match hardware {
        // Under `weights: auto`, this reserve is part of the engine's id, so it is constant wherever that suffices.
        Hardware::Cpu => {
            estimate.overhead_bytes.max(PROCESS_BYTES).saturating_add(saved_memory(job, model, load))
        }
        _ => DRIVER_BYTES + PROCESS_BYTES,
    };
    let mut stages = Vec::new();
    for layers in split.stage_sizes(model.layers) {
        let share = |total: u64| {
            (u128::from(total) * layers as u128 / (model.layers.max(1) * split.tensor) as u128) as u64
        };
        stages.push(RankMemory {
            weights_bytes: share(weights_bytes),
            kv_cache_bytes: share(cache_bytes.saturating_add(draft_cache_memory(job, model, load))),
            buffers_bytes: compute_bytes.saturating_add(overhead_bytes),
        });
    }
    stages
}

/// Whether ggml has a flash attention kernel for heads of this size. Without one, attention falls back to the CPU, and
/// a tensor split aborts. Sizes past 256 are left out for CUDA and ROCm, because their kernels have further conditions.
/// Metal's sizes do not matter, as a Mac has one GPU.
fn has_flash_attention(hardware: Hardware, head_size: usize) -> bool {
    match hardware {
        Hardware::Cuda | Hardware::Rocm => [40, 64, 72, 80, 96, 112, 128, 256].contains(&head_size),
        Hardware::Vulkan => head_size.is_multiple_of(8),
        _ => true,
    }
}

struct GgmlRules<'a> {
    job: &'a Job,
    hardware: Hardware,
    contents: &'a EngineContents,
    load: Load,
    host_experts: HostExperts,
}

impl GgmlRules<'_> {
    /// Says why a valid split would only be slower than one device, or returns `None` if it may help.
    fn slowdown_reason(&self, split: &Split, device_memory: Option<u64>) -> Option<&'static str> {
        let unsplit_bytes = self.stage_memory(&Split::default())[0].total();
        let fits_one_device = device_memory.is_some_and(|capacity| unsplit_bytes <= capacity);
        if split.world_size() == 1 {
            None
        } else if self.hardware == Hardware::Cpu {
            Some("on a CPU, the ranks share the same processors and memory, and talk over loopback")
        } else if split.pipeline > 1 && fits_one_device {
            Some("the stages take turns, and the engine fits on one device")
        } else if split.tensor > 1 && self.contents.bytes < MIN_TENSOR_SPLIT_BYTES {
            Some("the ranks of so small an engine mostly wait for each other")
        } else {
            None
        }
    }

    /// Returns the first reason why this engine cannot have so many tensor ranks.
    fn tensor_violation(&self, tensor_ranks: usize) -> Option<String> {
        let model = &self.contents.summary;
        let type_name = &self.contents.precision.weights;
        let format = serde_json::from_value::<Format>(type_name.as_str().into()).ok();
        let row_lengths = [model.heads * model.head_size, model.feed_forward];
        if tensor_ranks > model.kv_heads.max(1) {
            Some(format!("{} KV heads would leave ranks without attention", model.kv_heads))
        } else if format.is_some_and(|format| row_lengths.contains(&format.block_weights())) {
            Some(format!("some rows are a single block of {type_name}, which ggml cannot split"))
        } else if self.job.drafts_with_prediction_layer() {
            Some("`serve.draft: mtp` is not known to split rightly".into())
        } else if !self.job.adapters.is_empty() {
            Some("`serve.adapters` cannot be split by tensor".into())
        } else if self.load.fixed_flash_attention() == Some(false) {
            Some(
                "that needs flash attention, which `serve.flash_attention` or a float32 KV cache rules out"
                    .into(),
            )
        } else if !has_flash_attention(self.hardware, model.head_size) {
            Some(format!(
                "that needs flash attention, which ggml lacks on {} for heads of size {}",
                self.hardware, model.head_size
            ))
        } else {
            None
        }
    }
}

impl SplitRules for GgmlRules<'_> {
    fn violations(&self, split: &Split) -> Vec<SplitError> {
        let model = &self.contents.summary;
        let splits_tensors = split.tensor > 1;
        let main_field = if splits_tensors { "tensor" } else { "pipeline" };
        let mut violations = Vec::new();
        let mut add =
            |field: &'static str, cause: &str| violations.push(SplitError { field, cause: cause.into() });
        if splits_tensors && model.embedding.is_none() && !TENSOR_SPLIT_FAMILIES.contains(&&*model.family) {
            add("tensor", &format!("the tensors of a {} model are not known to split rightly", model.family));
        }
        if split.world_size() > 1 && self.job.spec.target.host_experts {
            add(main_field, "`target.host_experts` is for a single GPU");
        }
        if split.expert > 1 {
            add("expert", "the embedded runtime has no expert split; its tensor split divides each expert");
        }
        if split.virtual_pipeline > 1 {
            add("virtual_pipeline", "the embedded runtime has no virtual stages");
        }
        if splits_tensors && split.pipeline > 1 {
            add("pipeline", "the embedded runtime splits tensors or layers, not both");
        }
        if split.tensor.max(split.pipeline) > MAX_RANKS {
            add(main_field, &format!("the embedded runtime has at most {MAX_RANKS} ranks"));
        }
        if split.world_size() > 1 && model.embedding.is_some() {
            add(main_field, &format!("{} is not split", model.kind()));
        }
        if splits_tensors && let Some(cause) = self.tensor_violation(split.tensor) {
            add("tensor", &cause);
        }
        violations.dedup_by_key(|violation| violation.field);
        if violations.is_empty() {
            violations.extend(split.validate_stages(model.layers));
        }
        violations
    }

    fn stage_memory(&self, split: &Split) -> Vec<RankMemory> {
        let stages = stage_memory(
            self.job,
            self.hardware,
            &self.contents.summary,
            self.load,
            split,
            self.contents.bytes,
        );
        stages.into_iter().map(|whole| self.host_experts.gpu_memory(whole)).collect()
    }

    /// Suggests a pipeline with the same number of ranks, which may work where a tensor split does not.
    fn alternative(&self, split: &Split) -> Option<String> {
        let by_layers = Split { pipeline: split.tensor * split.pipeline * split.expert, ..Split::default() };
        if split.tensor > 1 && self.violations(&by_layers).is_empty() {
            return Some(parallelism_hint(&by_layers));
        }
        None
    }

    fn fits_with_host_experts(&self, capacity: u64) -> bool {
        if self.job.spec.target.host_experts
            || HostExperts::obstacle(self.job, self.hardware, self.contents).is_some()
        {
            return false;
        }
        let all = HostExperts::of_first_layers(self.contents, self.contents.expert_bytes.len());
        all.gpu_memory(self.stage_memory(&Split::default())[0]).total() <= capacity
    }

    fn has_auto_quantization(&self) -> bool {
        !self.job.spec.target.host_experts
    }
}
