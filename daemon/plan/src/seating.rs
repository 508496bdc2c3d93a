//! Where an engine will run, and what that takes of this host.

use enginery_artifact::Placement;
use enginery_artifact::export::{Export, Exported};
use enginery_compiler::shard::Split;
use enginery_model::Problem;
use enginery_runtime::{KvCache, Load};
use enginery_spec::{Hardware, Job};

use crate::aim::Aim;
use crate::embedded;
use crate::export::{RUNTIME_BYTES, ToolNeeds, exported, tool_needs};
use crate::layout::Rank;
use crate::load::{BASE_MEMORY, memory};
use crate::serving::serving;
use crate::survey::Survey;

pub struct Seating {
    pub placement: Placement,
    /// Empty for an export that was built elsewhere.
    pub ranks: Vec<Rank>,
    pub export: Option<Exported>,
    pub tool: Option<ToolNeeds>,
    /// Of this host: to build quickly, to build at all, and for one replica.
    pub memory: [u64; 3],
    /// To build and for one replica, if the tool were here.
    pub tool_memory: Option<[u64; 2]>,
    /// What it needs here, and is not here.
    pub lack: Option<Problem>,
}

impl Seating {
    pub fn embedded(
        job: &Job,
        aim: &Aim,
        survey: &Survey,
        load: Load,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Vec<Problem>> {
        let (model, bytes) = (&survey.contents.summary, survey.contents.bytes);
        let (split, ranks) = embedded::layout(job, aim, &survey.contents, load, warnings)?;
        let ((build, serve), prefixes) =
            (memory(model, bytes, load), serving(job, model, load).prefix_cache_bytes);
        let (least, processes) = (memory(model, 0, load).0, split.world() as u64);
        let memory = match aim.hardware {
            Hardware::Cpu if processes == 1 => [build, least, serve.saturating_add(prefixes)],
            // A rank has a copy of its weights, and cannot leave them on the disk.
            Hardware::Cpu => [build, build, serve.saturating_add(prefixes)]
                .map(|own| own.saturating_add(processes * BASE_MEMORY)),
            _ => [gating(survey), gating(survey), RUNTIME_BYTES.saturating_add(prefixes)],
        };
        let lack = aim.lack_of_devices(job, split.world(), job.replicas());
        Ok(Self {
            placement: placement(aim, split),
            ranks,
            export: None,
            tool: None,
            memory,
            tool_memory: None,
            lack,
        })
    }

    pub fn exported(job: &Job, aim: &Aim, survey: &Survey, export: &Export) -> Self {
        let ranks = survey.choices.export.as_ref().map(|(_, ranks)| ranks.clone()).unwrap_or_default();
        let (split, exported, bytes) =
            (export.launch.split.clone(), exported(export, job, aim), survey.contents.bytes);
        let processes = split.world() as u64 * RUNTIME_BYTES;
        let server = match aim.hardware {
            _ if job.spec.serve.is_none() => 0,
            Hardware::Cpu => ranks.iter().map(|rank| rank.need.total()).sum::<u64>().max(processes + bytes),
            _ => processes,
        };
        let tool = tool_needs(export, bytes);
        let (compiler, serve) =
            (tool.map_or(0, |tool| tool.memory_bytes), if exported.served { server } else { 0 });
        let build = gating(survey).max(if exported.tool.is_some() { compiler } else { 0 }).max(serve);
        let lack = match exported.served {
            true => aim.lack_of_devices(job, split.world(), job.replicas()),
            false => job.spec.validate.min_tokens_per_second.map(|_| {
                let hint =
                    "remove it; or name the runtime under `tools` in the daemon's config, and serve the job";
                job.refusal("validate.min_tokens_per_second", "needs the runtime's server", hint)
            }),
        };
        Self {
            placement: placement(aim, split),
            ranks,
            export: Some(exported),
            tool,
            memory: [build, build, serve],
            tool_memory: Some([compiler.max(server), server]),
            lack,
        }
    }
}

fn placement(aim: &Aim, parallelism: Split) -> Placement {
    Placement { runtime: aim.runtime, hardware: aim.hardware, parallelism }
}

/// The gate's memory where the engine takes none of this host's.
fn gating(survey: &Survey) -> u64 {
    memory(&survey.contents.summary, 0, Load::new(1, enginery_gate::WINDOW, KvCache::Float16)).0
}
