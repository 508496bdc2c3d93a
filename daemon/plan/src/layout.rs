//! Settles how an engine is split, and what each rank then needs.

use bytesize::ByteSize;
use enginery_compiler::shard::{Misfit, Split};
use enginery_model::Problem;
use enginery_spec::{Hardware, Job};
use serde::Serialize;

use crate::aim::Aim;
use crate::load::SMALLER_CACHE;

/// The most ranks that `auto` or a hint tries.
const MAX_RANKS: usize = 64;
/// Beyond one machine's fast links, stages do better than more tensor ranks.
const USUAL_TENSOR: usize = 8;

/// Of one device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Need {
    pub weights_bytes: u64,
    pub kv_cache_bytes: u64,
    /// For activations, and for the runtime itself.
    pub buffers_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Rank {
    pub rank: usize,
    pub stage: usize,
    pub layers: usize,
    #[serde(flatten)]
    pub need: Need,
    /// Null unless the device's memory is known.
    pub headroom_bytes: Option<u64>,
}

impl Need {
    pub fn total(self) -> u64 {
        self.weights_bytes.saturating_add(self.kv_cache_bytes).saturating_add(self.buffers_bytes)
    }
}

/// What a runtime makes of a split.
pub trait Splitter {
    fn misfits(&self, split: &Split) -> Vec<Misfit>;

    /// For each stage.
    fn needs(&self, split: &Split) -> Vec<Need>;

    /// A change of another key under which the split would work.
    fn way_out(&self, _split: &Split) -> Option<String> {
        None
    }
}

pub struct Layouts<'a> {
    pub job: &'a Job,
    pub aim: &'a Aim<'a>,
    pub layers: usize,
    pub splitter: &'a dyn Splitter,
}

impl Layouts<'_> {
    /// `usual` is the runtime's split of one rank.
    pub fn choose(&self, usual: Split) -> Result<(Split, Vec<Rank>), Vec<Problem>> {
        let asked = self.job.split(usual.clone());
        let split = match (self.job.spec.parallelism.layout, self.aim.memory) {
            (None, _) => asked,
            // More ranks on one CPU have no more memory.
            (Some(_), None) if self.aim.hardware == Hardware::Cpu => asked,
            (Some(_), None) => {
                let hint = "give `target.device` or `target.memory`";
                return Err(vec![self.job.refusal(
                    "parallelism",
                    "is `auto`, but the devices' memory is not known",
                    hint,
                )]);
            }
            (Some(_), Some(_)) => self.smallest(&asked).unwrap_or(asked),
        };
        let misfits = self.misfits(&split);
        if !misfits.is_empty() {
            return Err(misfits.iter().map(|misfit| self.refusal(&split, misfit)).collect());
        }
        if let Some(problem) = self.overflow(&split) {
            return Err(vec![problem]);
        }
        let needs = self.splitter.needs(&split);
        let ranks = split.ranks().enumerate().map(|(rank, own)| Rank {
            rank,
            stage: own.stage,
            layers: split.layers(self.layers, own.stage).count(),
            need: needs[own.stage],
            headroom_bytes: self.aim.memory.map(|memory| memory - needs[own.stage].total()),
        });
        let ranks = ranks.collect();
        // So that no runtime's own idea of an even split counts.
        let is_listed = split.pipeline > 1 && split.virtual_pipeline == 1 && split.noop_layers.is_empty();
        let layers_per_stage = if is_listed { split.stage_sizes(self.layers) } else { Vec::new() };
        Ok((Split { layers_per_stage, ..split }, ranks))
    }

    fn misfits(&self, split: &Split) -> Vec<Misfit> {
        let (mut all, needed) = (self.splitter.misfits(split), split.world() * self.job.replicas());
        let counted = self.aim.device.and_then(|(name, device)| Some((name, device.count?)));
        if let Some((name, count)) = counted.filter(|(_, count)| needed > *count && all.is_empty()) {
            let fields = [("tensor", split.tensor), ("pipeline", split.pipeline), ("expert", split.expert)];
            let field = fields
                .into_iter()
                .find(|(_, size)| *size > 1 && split.world() > count)
                .map_or("data", |(field, _)| field);
            all.push(Misfit { field, cause: format!("that takes {needed} devices, and {name} has {count}") });
        }
        all
    }

    fn largest_need(&self, split: &Split) -> Need {
        self.splitter.needs(split).into_iter().max_by_key(|need| need.total()).unwrap_or_default()
    }

    fn fits(&self, split: &Split) -> bool {
        self.misfits(split).is_empty()
            && self.aim.memory.is_none_or(|memory| self.largest_need(split).total() <= memory)
    }

    /// With the fewest ranks.
    fn smallest(&self, asked: &Split) -> Option<Split> {
        let plain = Split { expert: 1, virtual_pipeline: 1, layers_per_stage: Vec::new(), ..asked.clone() };
        let of_size = |ranks: usize| {
            let mut tensors: Vec<usize> =
                (1..=ranks).filter(|tensor| ranks.is_multiple_of(*tensor)).collect();
            tensors.sort_by_key(|tensor| {
                tensor.abs_diff(USUAL_TENSOR) + if *tensor > USUAL_TENSOR { MAX_RANKS } else { 0 }
            });
            tensors.into_iter().map(move |tensor| (tensor, ranks / tensor))
        };
        let mut all = (1..=MAX_RANKS).flat_map(of_size).map(|(tensor, pipeline)| Split {
            tensor,
            pipeline,
            ..plain.clone()
        });
        all.find(|split| self.fits(split))
    }

    fn refusal(&self, split: &Split, Misfit { field, cause }: &Misfit) -> Problem {
        let with = |size: usize| {
            let mut other = split.clone();
            *match *field {
                "tensor" => &mut other.tensor,
                "pipeline" => &mut other.pipeline,
                "expert" => &mut other.expert,
                "virtual_pipeline" => &mut other.virtual_pipeline,
                _ => return None,
            } = size;
            Some(other)
        };
        if *field == "pipeline" && !split.layers_per_stage.is_empty() {
            let cause = format!("has {} stages, but {cause}", split.pipeline);
            return self.job.refusal("parallelism.layers_per_stage", &cause, "list fewer, or remove the key");
        }
        let Some(own) = (1..=256).find(|size| with(*size).as_ref() == Some(split)) else {
            let (key, hint) = match *field {
                "noop_layers" => ("target.options.noop_layers", "change the list, or remove the key".into()),
                "data" => ("parallelism.data", "lower it".into()),
                _ => {
                    let even =
                        Split { layers_per_stage: Vec::new(), noop_layers: Vec::new(), ..split.clone() };
                    (
                        "parallelism.layers_per_stage",
                        format!("remove the key, which gives {:?}", even.stage_sizes(self.layers)),
                    )
                }
            };
            return self.job.refusal(key, &format!("does not work: {cause}"), &hint);
        };
        // The other keys' misfits have hints of their own, but the change must not add to them.
        let others = self.misfits(split).len() - 1;
        let works = |size: &usize| {
            let all = with(*size).map(|other| self.misfits(&other));
            all.is_some_and(|all| all.len() <= others && all.iter().all(|misfit| misfit.field != *field))
        };
        let near: Vec<_> = (1..own)
            .rfind(works)
            .into_iter()
            .chain((own + 1..=MAX_RANKS).find(works))
            .map(|size| size.to_string())
            .collect();
        let ways = (!near.is_empty())
            .then(|| format!("set it to {}", near.join(" or ")))
            .into_iter()
            .chain(self.splitter.way_out(split));
        let hint = Some(ways.collect::<Vec<_>>().join("; or ")).filter(|hint| !hint.is_empty());
        let hint =
            hint.unwrap_or("no size works here: choose another `quantization`, or another runtime".into());
        self.job.refusal(&format!("parallelism.{field}"), &format!("is {own}, but {cause}"), &hint)
    }

    fn overflow(&self, split: &Split) -> Option<Problem> {
        let (need, memory) = (self.largest_need(split), self.aim.memory?);
        if need.total() <= memory {
            return None;
        }
        let (key, what) = match self.aim.device.filter(|_| self.job.spec.target.memory.is_none()) {
            Some((name, _)) => ("target.device", format!("{name}, with {} a device", ByteSize(memory))),
            None if self.job.spec.target.memory.is_none() => {
                ("parallelism", format!("for devices of {}", ByteSize(memory)))
            }
            None => ("target.memory", ByteSize(memory).to_string()),
        };
        let [all, weights, cache] = [need.total(), need.weights_bytes, need.kv_cache_bytes].map(ByteSize);
        let who = if split.world() == 1 { "serving" } else { "a rank" };
        let cause = format!(
            "is {what}, but {who} needs about {all}, with {weights} of weights and {cache} of KV cache"
        );
        let larger = self.smallest(split).filter(|_| self.aim.hardware != Hardware::Cpu).map(
            |Split { tensor, pipeline, .. }| match (tensor, pipeline) {
                (_, 1) => format!("set `parallelism: {{tensor: {tensor}}}`"),
                (1, _) => format!("set `parallelism: {{pipeline: {pipeline}}}`"),
                _ => format!("set `parallelism: {{tensor: {tensor}, pipeline: {pipeline}}}`"),
            },
        );
        let can_fill = self.aim.runtime.is_embedded() && key == "target.memory";
        let fewer_bits =
            if can_fill { "set `quantization: auto`" } else { "choose fewer bits in `quantization`" };
        let shrink = (can_fill || need.total() - need.kv_cache_bytes < memory).then(|| SMALLER_CACHE.into());
        let ways: Vec<String> = larger.into_iter().chain([fewer_bits.into()]).chain(shrink).collect();
        Some(self.job.refusal(key, &cause, &ways.join(", or ")))
    }
}
