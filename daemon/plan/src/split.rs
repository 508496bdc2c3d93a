//! Chooses how an engine is split over devices, and explains a split that does not work.

use bytesize::ByteSize;
use enginery_compiler::shard::{Split, SplitError};
use enginery_model::Problem;
use enginery_spec::{Hardware, Job};
use serde::Serialize;

use crate::memory::SMALLER_CACHE_HINT;
use crate::target::{CatalogEntry, ResolvedTarget};

/// The most ranks that `parallelism: auto` or a hint tries.
const MAX_RANKS: usize = 64;
/// Tensor ranks need the fast links within one machine, which usually has this many devices. Beyond that, pipeline
/// stages do better.
const PREFERRED_TENSOR_RANKS: usize = 8;

/// The memory that one rank takes on its device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct RankMemory {
    pub weights_bytes: u64,
    pub kv_cache_bytes: u64,
    /// This covers the activations and the runtime itself.
    pub buffers_bytes: u64,
}

impl RankMemory {
    pub fn total(self) -> u64 {
        self.weights_bytes.saturating_add(self.kv_cache_bytes).saturating_add(self.buffers_bytes)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PlannedRank {
    pub rank: usize,
    pub stage: usize,
    pub layers: usize,
    #[serde(flatten)]
    pub memory: RankMemory,
    /// The memory that stays free. It is null unless the device's memory is known.
    pub headroom_bytes: Option<u64>,
}

pub struct ChosenSplit {
    pub split: Split,
    pub ranks: Vec<PlannedRank>,
}

/// What one runtime allows of a split, and how much memory it takes for it.
pub trait SplitRules {
    /// Lists why the runtime cannot run this split.
    fn violations(&self, split: &Split) -> Vec<SplitError>;

    /// Returns the memory of one rank of each pipeline stage.
    fn stage_memory(&self, split: &Split) -> Vec<RankMemory>;

    /// Suggests a change to another spec key that would make the job work.
    fn alternative(&self, split: &Split) -> Option<String>;

    /// Whether `target.host_experts` would make the engine fit on one device with this much memory.
    fn fits_with_host_experts(&self, _capacity: u64) -> bool {
        false
    }

    /// Whether `quantization: auto` can shrink the weights to fit `target.memory`.
    fn has_auto_quantization(&self) -> bool;
}

pub struct SplitPlanner<'a> {
    pub job: &'a Job,
    pub target: &'a ResolvedTarget<'a>,
    pub layers: usize,
    pub rules: &'a dyn SplitRules,
}

impl SplitPlanner<'_> {
    /// Returns the split that the spec asks for, or the smallest that fits with `parallelism: auto`. `single_rank` is
    /// the split that the runtime has if the spec gives no `parallelism`.
    pub fn choose(&self, single_rank: Split) -> Result<ChosenSplit, Vec<Problem>> {
        let mut split = self.job.split(single_rank);
        if self.job.spec.parallelism.layout.is_some() {
            split = self.automatic_split(split).map_err(|problem| vec![problem])?;
        }
        let violations = self.violations(&split);
        if !violations.is_empty() {
            return Err(violations.iter().map(|violation| self.explain(&split, violation)).collect());
        }
        if let Some(problem) = self.memory_overflow(&split) {
            return Err(vec![problem]);
        }
        let ranks = self.plan_ranks(&split);
        // The stages are spelled out, so that no runtime applies its own idea of an even split.
        let has_plain_stages =
            split.pipeline > 1 && split.virtual_pipeline == 1 && split.noop_layers.is_empty();
        split.layers_per_stage = if has_plain_stages { split.stage_sizes(self.layers) } else { Vec::new() };
        Ok(ChosenSplit { split, ranks })
    }

    fn automatic_split(&self, requested: Split) -> Result<Split, Problem> {
        if self.target.device_memory.is_some() {
            return Ok(self.smallest_fitting(&requested).unwrap_or(requested));
        }
        // Ranks on a CPU share the same memory, so a split would not help the engine fit.
        if self.target.hardware == Hardware::Cpu {
            return Ok(requested);
        }
        let cause = "is `auto`, but the devices' memory is not known";
        Err(self.job.key_problem("parallelism", cause, "give `target.device` or `target.memory`"))
    }

    fn plan_ranks(&self, split: &Split) -> Vec<PlannedRank> {
        let stage_memory = self.rules.stage_memory(split);
        let mut ranks = Vec::new();
        for (index, rank) in split.ranks().enumerate() {
            let memory = stage_memory[rank.stage];
            ranks.push(PlannedRank {
                rank: index,
                stage: rank.stage,
                layers: split.layers(self.layers, rank.stage).count(),
                memory,
                headroom_bytes: self.target.device_memory.map(|capacity| capacity - memory.total()),
            });
        }
        ranks
    }

    /// Returns the runtime's objections to the split. If there are none, it checks that the machine in `target.device`
    /// has enough devices.
    fn violations(&self, split: &Split) -> Vec<SplitError> {
        let mut violations = self.rules.violations(split);
        let needed = split.world_size() * self.job.replicas();
        if violations.is_empty()
            && let Some(CatalogEntry { name, device }) = self.target.device
            && let Some(count) = device.count
            && needed > count
        {
            let field = if split.world_size() <= count {
                "data"
            } else if split.tensor > 1 {
                "tensor"
            } else if split.pipeline > 1 {
                "pipeline"
            } else if split.expert > 1 {
                "expert"
            } else {
                "data"
            };
            let cause = format!("that takes {needed} devices, and {name} has {count}");
            violations.push(SplitError { field, cause });
        }
        violations
    }

    fn largest_rank(&self, split: &Split) -> RankMemory {
        self.rules.stage_memory(split).into_iter().max_by_key(|memory| memory.total()).unwrap_or_default()
    }

    fn fits(&self, split: &Split) -> bool {
        self.violations(split).is_empty()
            && self.target.device_memory.is_none_or(|capacity| self.largest_rank(split).total() <= capacity)
    }

    /// Finds the split with the fewest ranks that fits.
    fn smallest_fitting(&self, requested: &Split) -> Option<Split> {
        let base =
            Split { expert: 1, virtual_pipeline: 1, layers_per_stage: Vec::new(), ..requested.clone() };
        for ranks in 1..=MAX_RANKS {
            for tensor in tensor_sizes_by_preference(ranks) {
                let candidate = Split { tensor, pipeline: ranks / tensor, ..base.clone() };
                if self.fits(&candidate) {
                    return Some(candidate);
                }
            }
        }
        None
    }

    /// Turns a violation into a problem whose hint names the nearest sizes that work.
    fn explain(&self, split: &Split, violation: &SplitError) -> Problem {
        let SplitError { field, cause } = violation;
        if *field == "pipeline" && !split.layers_per_stage.is_empty() {
            let cause = format!("has {} stages, but {cause}", split.pipeline);
            return self.job.key_problem(
                "parallelism.layers_per_stage",
                &cause,
                "list fewer, or remove the key",
            );
        }
        let Some(size) = size_field(&mut split.clone(), field).copied() else {
            return self.explain_other_key(split, violation);
        };
        let mut fixes = Vec::new();
        let sizes = self.nearest_working_sizes(split, field, size);
        if !sizes.is_empty() {
            let sizes: Vec<String> = sizes.iter().map(usize::to_string).collect();
            fixes.push(format!("set it to {}", sizes.join(" or ")));
        }
        fixes.extend(self.rules.alternative(split));
        if fixes.is_empty() {
            fixes.push("no size works here: choose another `quantization`, or another runtime".into());
        }
        let cause = format!("is {size}, but {cause}");
        self.job.key_problem(&format!("parallelism.{field}"), &cause, &fixes.join("; or "))
    }

    /// Explains a violation by a key that is not one of the split's sizes.
    fn explain_other_key(&self, split: &Split, violation: &SplitError) -> Problem {
        let cause = format!("does not work: {}", violation.cause);
        match violation.field {
            "noop_layers" => self.job.key_problem(
                "target.options.noop_layers",
                &cause,
                "change the list, or remove the key",
            ),
            "data" => self.job.key_problem("parallelism.data", &cause, "lower it"),
            _ => {
                let even = Split { layers_per_stage: Vec::new(), noop_layers: Vec::new(), ..split.clone() };
                let hint = format!("remove the key, which gives {:?}", even.stage_sizes(self.layers));
                self.job.key_problem("parallelism.layers_per_stage", &cause, &hint)
            }
        }
    }

    /// Returns the next smaller and the next larger size of this field that work.
    fn nearest_working_sizes(&self, split: &Split, field: &str, current: usize) -> Vec<usize> {
        // A size works if it mends this field's violation and adds no other. Violations by other keys may remain, since
        // they get hints of their own.
        let other_violations = self.violations(split).len() - 1;
        let works = |size: &usize| {
            let mut candidate = split.clone();
            *size_field(&mut candidate, field).expect("the field is a size") = *size;
            let violations = self.violations(&candidate);
            violations.len() <= other_violations
                && violations.iter().all(|violation| violation.field != field)
        };
        let smaller = (1..current).rfind(works);
        let larger = (current + 1..=MAX_RANKS).find(works);
        smaller.into_iter().chain(larger).collect()
    }

    fn memory_overflow(&self, split: &Split) -> Option<Problem> {
        let capacity = self.target.device_memory?;
        let needed = self.largest_rank(split);
        if needed.total() <= capacity {
            return None;
        }
        let capacity_text = ByteSize(capacity);
        let (key, value) = match (&self.job.spec.target.memory, self.target.device) {
            (Some(_), _) => ("target.memory", capacity_text.to_string()),
            (None, Some(CatalogEntry { name, .. })) => {
                ("target.device", format!("{name}, with {capacity_text} a device"))
            }
            (None, None) => ("parallelism", format!("for devices of {capacity_text}")),
        };
        let subject = if split.world_size() == 1 { "serving" } else { "a rank" };
        let cause = format!(
            "is {value}, but {subject} needs about {}, with {} of weights and {} of KV cache",
            ByteSize(needed.total()),
            ByteSize(needed.weights_bytes),
            ByteSize(needed.kv_cache_bytes)
        );

        let mut fixes = Vec::new();
        if self.target.hardware != Hardware::Cpu
            && let Some(larger) = self.smallest_fitting(split)
        {
            fixes.push(parallelism_hint(&larger));
        }
        if self.rules.fits_with_host_experts(capacity) {
            fixes.push("keep experts in main memory with `target.host_experts: true`".into());
        }
        let can_use_auto = self.rules.has_auto_quantization() && self.job.spec.target.memory.is_some();
        if can_use_auto {
            fixes.push("set `quantization: auto`".into());
        } else {
            fixes.push("choose fewer bits in `quantization`".into());
        }
        if can_use_auto || needed.total() - needed.kv_cache_bytes < capacity {
            fixes.push(SMALLER_CACHE_HINT.into());
        }
        Some(self.job.key_problem(key, &cause, &fixes.join(", or ")))
    }
}

/// Returns the divisors of `ranks`: first those up to `PREFERRED_TENSOR_RANKS` in descending order, and then the larger
/// ones in ascending order.
fn tensor_sizes_by_preference(ranks: usize) -> impl Iterator<Item = usize> {
    let within_machine = (1..=PREFERRED_TENSOR_RANKS).rev();
    let across_machines = PREFERRED_TENSOR_RANKS + 1..=ranks;
    within_machine.chain(across_machines).filter(move |tensor| ranks.is_multiple_of(*tensor))
}

fn size_field<'a>(split: &'a mut Split, field: &str) -> Option<&'a mut usize> {
    match field {
        "tensor" => Some(&mut split.tensor),
        "pipeline" => Some(&mut split.pipeline),
        "expert" => Some(&mut split.expert),
        "virtual_pipeline" => Some(&mut split.virtual_pipeline),
        _ => None,
    }
}

pub fn parallelism_hint(split: &Split) -> String {
    match (split.tensor, split.pipeline) {
        (tensor, 1) => format!("set `parallelism: {{tensor: {tensor}}}`"),
        (1, pipeline) => format!("set `parallelism: {{pipeline: {pipeline}}}`"),
        (tensor, pipeline) => format!("set `parallelism: {{tensor: {tensor}, pipeline: {pipeline}}}`"),
    }
}
