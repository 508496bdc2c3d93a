//! The child process that compiles and gates. It reads one request, writes JSON messages, and never opens SQLite.

mod adapter;
mod compile;
mod embedded;
mod export;
mod opened;
mod progress;
mod tune;

use enginery_base::child::{exit_with_parent, read_request, send_to_parent};
use enginery_base::error::Result;
use enginery_base::host;
use enginery_gate::{GateSetup, Limits, ProgressObserver};
use enginery_targets::{devices, network};

use self::opened::OpenSource;
use self::progress::{ProgressReporter, log};
use crate::device;
use crate::protocol::{RequestedKind, WorkerMessage, WorkerRequest, WorkerResult, WorkerTask};

/// Builds yield the processor to replicas.
const NICENESS: i32 = 10;

pub fn main() -> Result<()> {
    configure_process();
    let request: WorkerRequest = read_request()?;
    if request.needs_private_network
        && let Err(error) = network::enter_private()
    {
        send_to_parent(&WorkerMessage::End(Err(error)));
        return Ok(());
    }
    exit_with_parent();
    if runs_reference(&request.task) {
        match device::open_gpu() {
            Ok(None) => {}
            Ok(Some(kind)) => log(format!("the reference and the solver use {kind}")),
            Err(error) => log(error.to_string()),
        }
    }
    let result = run(&request, &mut ProgressReporter::default());
    send_to_parent(&WorkerMessage::PeakMemory(host::take_peak_memory()));
    send_to_parent(&WorkerMessage::End(result.map(Box::new)));
    Ok(())
}

/// This must run before any thread starts, because a thread inherits its priority when it starts.
fn configure_process() {
    // The highest OOM score makes the kernel end this process first when memory runs out. Failures are ignored, since
    // neither the priority nor the score affects the result.
    let _ = rustix::process::nice(NICENESS);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    enginery_runtime::map_large_blocks();
    let memory = host::total_memory();
    // The host's memory is given as zero where it is unknown.
    if memory > 0 {
        enginery_runtime::llama::set_memory_limit(memory);
    }
}

fn runs_reference(task: &WorkerTask) -> bool {
    match task {
        WorkerTask::Compile(source) => source.recipe.is_compiled() || source.reference.is_some(),
        WorkerTask::Adopt(_) => false,
    }
}

fn run(request: &WorkerRequest, observer: &mut dyn ProgressObserver) -> Result<WorkerResult> {
    let folder = request.state.engine(&request.engine);
    let limits = Limits { text: request.gate_text.clone(), ..request.limits.clone() };
    let devices = match request.kind {
        RequestedKind::Embedded => {
            devices::open_devices(&request.placement, host::threads(), Some(&request.state.device_leases()))?
                .with_prediction_layer(request.serving.mtp)
        }
        RequestedKind::Export(_) => Default::default(),
    };
    let setup = GateSetup {
        engine: &folder,
        devices: &devices,
        load: request.load,
        serving: request.serving,
        threads: host::threads(),
        limits: &limits,
        eval: request.eval.as_ref(),
    };
    if folder.exists() {
        observer.step("verify");
    }
    let source = match &request.task {
        WorkerTask::Compile(source) => Some(OpenSource::open(source)?),
        WorkerTask::Adopt(_) => None,
    };
    match &request.kind {
        RequestedKind::Embedded => embedded::build(request, source.as_ref(), setup, observer),
        RequestedKind::Export(export) => export::build(request, export, source.as_ref(), setup, observer),
    }
}
