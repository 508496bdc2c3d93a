//! The embedded runtime's devices for one process: GPUs, or on a CPU a child for each rank.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use enginery_artifact::Placement;
use enginery_base::child;
use enginery_base::error::{Class, Error, Result};
use enginery_base::http::Signals;
use enginery_runtime::llama::{self, Cut, Devices};
use enginery_spec::Hardware;
use serde::{Deserialize, Serialize};

use super::{Seats, gpus};

#[derive(Serialize, Deserialize)]
struct Order {
    port: u16,
    threads: usize,
}

/// Blocking. They are this process's until it ends, and it ends if one of its ranks does. `seats` is the folder in which
/// a daemon's processes share the GPUs out.
pub fn open(placement: &Placement, threads: usize, seats: Option<&Path>) -> Result<Devices> {
    let (split, hardware, count) =
        (&placement.parallelism, placement.hardware, placement.parallelism.world());
    if count > llama::MAX_RANKS || count == 0 || (split.pipeline > 1 && split.layers_per_stage.len() != count)
    {
        return Err(Error::stall("the report has a split that cannot be", "build the engine again"));
    }
    let cut = (count > 1)
        .then(|| if split.tensor > 1 { Cut::Tensor } else { Cut::Layers(split.layers_per_stage.clone()) });
    match (hardware, cut) {
        (Hardware::Cpu, None) => Ok(Devices::default()),
        (Hardware::Cpu, Some(cut)) => {
            // Stages take turns, and tensor ranks work at once.
            let ports = (0..count).map(|rank| start(rank, (threads / split.tensor).max(1)));
            Ok(Devices::ranks(&ports.collect::<Result<Vec<_>>>()?, cut)?)
        }
        (_, cut) => {
            let found = gpus(hardware);
            let names: Vec<String> = (0..found.len()).map(|index| index.to_string()).collect();
            if found.len() < count {
                let message = format!(
                    "the engine needs {count} {hardware} devices, but this build finds {}",
                    found.len()
                );
                return Err(Error::stall(
                    message,
                    format!("check the driver, and build Enginery with ENGINERY_FEATURES={hardware}"),
                ));
            }
            let seats = seats.map(|folder| Seats::take(folder, hardware, &names, count, true)).transpose()?;
            let indexes =
                seats.map_or((0..count).collect(), |seats| Box::leak(Box::new(seats)).indexes.clone());
            Ok(Devices::gpus(&indexes.into_iter().map(|index| found[index]).collect::<Vec<_>>(), cut))
        }
    }
}

pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Returns its port once it listens.
fn start(rank: usize, threads: usize) -> Result<u16> {
    let failed = |cause: &dyn std::fmt::Display| {
        let hint =
            "check the free memory, and that Enginery was built by its scripts, which switch ggml's RPC on";
        Error::new(Class::Retry, format!("rank {rank} did not start: {cause}"), hint)
    };
    let port = free_port().map_err(|cause| failed(&cause))?;
    let (mut process, lifeline) = child::start_blocking("rank", &Order { port, threads }, Stdio::null())?;
    while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
        if let Ok(Some(status)) = process.try_wait() {
            return Err(failed(&status));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    std::thread::spawn(move || {
        let (_lifeline, status) = (lifeline, process.wait());
        eprintln!(
            "rank {rank} ended ({})",
            status.map_or_else(|cause| cause.to_string(), |status| status.to_string())
        );
        child::end();
    });
    Ok(port)
}

/// The child's side.
pub async fn serve_rank() -> Result<()> {
    let Order { port, threads } = child::receive_order()?;
    // A service manager signals every process at once, and the replica drains first.
    let _ignored = Signals::listen()?;
    tokio::task::spawn_blocking(move || llama::serve_rank(port, threads)).await?;
    Err(Error::stall(format!("the port {port} cannot be served"), "try again"))
}
