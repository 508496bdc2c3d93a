//! Opens the embedded runtime's devices for one process: GPUs, or on a CPU a child process for each rank.

use std::fmt::Display;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use enginery_artifact::Placement;
use enginery_base::child;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http::ShutdownSignals;
use enginery_model::counted;
use enginery_runtime::llama::{self, DeviceSplit, Devices};
use enginery_spec::Hardware;
use serde::{Deserialize, Serialize};

use super::discovery::gpus;
use super::lease::{DeviceLease, Sharing};

const CONNECT_INTERVAL: Duration = Duration::from_millis(5);

/// What a rank's process reads from its standard input.
#[derive(Serialize, Deserialize)]
struct RankRequest {
    port: u16,
    threads: usize,
}

/// Opens the devices of a placement. It blocks.
///
/// They belong to this process until it ends, and it ends if one of its ranks does. `leases_folder` is where a daemon's
/// processes share the GPUs out; without it, the first GPUs are used.
pub fn open_devices(placement: &Placement, threads: usize, leases_folder: Option<&Path>) -> Result<Devices> {
    let split = &placement.parallelism;
    let rank_count = split.world_size();
    let lacks_stages = split.pipeline > 1 && split.layers_per_stage.len() != rank_count;
    if !(1..=llama::MAX_RANKS).contains(&rank_count) || lacks_stages {
        return Err(Error::stall("the report has a split that cannot be", "build the engine again"));
    }
    let cut = if rank_count == 1 {
        None
    } else if split.tensor > 1 {
        Some(DeviceSplit::Tensor)
    } else {
        Some(DeviceSplit::Layers(split.layers_per_stage.clone()))
    };

    if placement.hardware != Hardware::Cpu {
        let gpus = open_gpus(placement.hardware, rank_count, cut, leases_folder)?;
        return Ok(gpus.with_host_experts(placement.host_expert_layers));
    }
    let Some(cut) = cut else {
        return Ok(Devices::default());
    };
    // Pipeline stages take turns, so each gets all threads. Tensor ranks work at once, so they share them.
    let threads_per_rank = (threads / split.tensor).max(1);
    let ports = (0..rank_count).map(|rank| start_rank(rank, threads_per_rank)).collect::<Result<Vec<_>>>()?;
    Ok(Devices::ranks(&ports, cut)?)
}

fn open_gpus(
    hardware: Hardware,
    count: usize,
    cut: Option<DeviceSplit>,
    leases_folder: Option<&Path>,
) -> Result<Devices> {
    let available = gpus(hardware);
    if available.len() < count {
        return Err(Error::stall(
            format!(
                "the engine needs {}, but this build finds {}",
                counted(count, &format!("{hardware} device")),
                available.len()
            ),
            format!("check the driver, and build Enginery with ENGINERY_FEATURES={hardware}"),
        ));
    }
    let indexes = match leases_folder {
        Some(folder) => {
            let names: Vec<String> = (0..available.len()).map(|index| index.to_string()).collect();
            let lease = DeviceLease::take(folder, hardware, &names, count, Sharing::Shared)?;
            // The lease must last as long as the process.
            Box::leak(Box::new(lease)).indexes.clone()
        }
        None => (0..count).collect(),
    };
    let chosen: Vec<_> = indexes.into_iter().map(|index| available[index]).collect();
    Ok(Devices::gpus(&chosen, cut))
}

/// Returns a loopback port on which nothing listens at the moment.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Starts a rank's process, and returns its port once it listens.
fn start_rank(rank: usize, threads: usize) -> Result<u16> {
    let port = free_port().map_err(|cause| start_error(rank, cause))?;
    let (mut process, child_stdin) =
        child::start_blocking("rank", &RankRequest { port, threads }, Stdio::null())?;
    while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
        if let Ok(Some(status)) = process.try_wait() {
            return Err(start_error(rank, status));
        }
        std::thread::sleep(CONNECT_INTERVAL);
    }
    // The engine cannot go on without one of its ranks, so this process ends with it.
    std::thread::spawn(move || {
        // The rank would end if its standard input closed.
        let _child_stdin = child_stdin;
        match process.wait() {
            Ok(status) => eprintln!("rank {rank} ended ({status})"),
            Err(cause) => eprintln!("rank {rank} ended ({cause})"),
        }
        child::kill_self();
    });
    Ok(port)
}

fn start_error(rank: usize, cause: impl Display) -> Error {
    Error::new(
        ErrorClass::Retry,
        format!("rank {rank} did not start: {cause}"),
        "check the free memory, and that Enginery was built by its scripts, which switch ggml's RPC on",
    )
}

/// The main function of a rank's process. It returns only if it cannot listen.
pub async fn serve_rank() -> Result<()> {
    let RankRequest { port, threads } = child::read_request_and_watch_parent()?;
    // A service manager signals every process at once. The rank ignores that, so that its replica can drain first.
    let _ignored = ShutdownSignals::listen()?;
    tokio::task::spawn_blocking(move || llama::serve_rank(port, threads)).await?;
    Err(Error::stall(format!("the port {port} cannot be served"), "try again"))
}
