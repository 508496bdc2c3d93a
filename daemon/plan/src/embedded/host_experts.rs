//! Keeps experts in main memory beside a GPU that is too small for them. A token uses few experts, so of all weights
//! they lose least on the CPU.

use enginery_artifact::EngineContents;
use enginery_model::Problem;
use enginery_spec::{Hardware, Job};

use crate::problems::REMOVE_IT;
use crate::split::RankMemory;
use crate::target::ResolvedTarget;

const KEY: &str = "target.host_experts";

/// The experts that stay in main memory: those of the first `layers`.
#[derive(Debug, Clone, Copy, Default)]
pub struct HostExperts {
    pub layers: usize,
    pub bytes: u64,
    /// To read a prompt, llama.cpp copies these experts to the GPU one layer at a time. This is the room for that.
    staging_bytes: u64,
}

impl HostExperts {
    pub fn of_first_layers(contents: &EngineContents, layers: usize) -> Self {
        let sizes = &contents.expert_bytes[..layers];
        Self {
            layers,
            bytes: sizes.iter().copied().fold(0, u64::saturating_add),
            staging_bytes: sizes.iter().copied().max().unwrap_or(0),
        }
    }

    /// Chooses the fewest layers with which the rest fits on the GPU, or else all. `whole` is what the GPU would need
    /// for the whole engine.
    pub fn choose(
        job: &Job,
        target: &ResolvedTarget,
        contents: &EngineContents,
        whole: RankMemory,
    ) -> Result<Self, Problem> {
        if !job.spec.target.host_experts {
            return Ok(Self::default());
        }
        if let Some(obstacle) = Self::obstacle(job, target.hardware, contents) {
            return Err(job.key_problem(KEY, obstacle, REMOVE_IT));
        }
        let all_layers = contents.expert_bytes.len();
        let fits = |experts: &Self| {
            target.device_memory.is_some_and(|capacity| experts.gpu_memory(whole).total() <= capacity)
        };
        let fewest = (0..all_layers).map(|layers| Self::of_first_layers(contents, layers)).find(fits);
        Ok(fewest.unwrap_or_else(|| Self::of_first_layers(contents, all_layers)))
    }

    /// Says why this job cannot keep experts in main memory, or returns `None` if it can.
    pub fn obstacle(job: &Job, hardware: Hardware, contents: &EngineContents) -> Option<&'static str> {
        if contents.summary.expert_count.is_none() {
            Some("has no effect on a model without experts")
        } else if matches!(hardware, Hardware::Cpu | Hardware::Metal) {
            Some("needs a GPU with memory of its own")
        } else if contents.expert_bytes.is_empty() {
            Some("needs the sizes of the experts, which this engine does not record")
        } else if !job.spec.parallelism.splitting_keys().is_empty() {
            Some("is for a single GPU, and `parallelism` splits the engine")
        } else if job.spec.quantization.is_auto() {
            Some("needs the sizes of the experts, which `weights: auto` settles only in the build")
        } else {
            None
        }
    }

    /// What the GPU needs without these experts, if it needs `whole` with them.
    pub fn gpu_memory(&self, whole: RankMemory) -> RankMemory {
        RankMemory {
            weights_bytes: whole.weights_bytes.saturating_sub(self.bytes),
            buffers_bytes: whole.buffers_bytes.saturating_add(self.staging_bytes),
            ..whole
        }
    }
}
