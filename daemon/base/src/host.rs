//! What this machine has, and what this process uses of it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sysinfo::System;

/// Physical cores, within the process's quota: llama.cpp gains nothing from a core's second thread.
pub fn threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    // Small virtual machines show two processors as one core, yet gain from both.
    System::physical_core_count().map_or(allowed, |cores| cores.max(4).min(allowed))
}

/// Replicas that each took all threads would wait for each other at every step.
pub fn threads_of_one(replicas: usize) -> usize {
    (threads() / replicas.max(1)).max(1)
}

/// How many plans and digests one process works on at once.
pub fn readers() -> usize {
    threads().clamp(2, 8)
}

/// What a process that runs an engine wants in its environment, unless the user has chosen otherwise.
/// Libraries read these before `main`.
pub fn missing_tuning() -> Vec<(&'static str, &'static str)> {
    let tuning = [
        // llama.cpp's threads spin while they wait for each other. With OpenMP's own count, two
        // engines that share the processors are each over twenty times slower than one alone.
        ("GOMP_SPINCOUNT", "500"),
        // On small pages, page faults take a tenth of a build.
        ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
    ];
    tuning.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()).collect()
}

/// Replaces this process with a tuned one. If that fails, it goes on as it is.
pub fn tune() {
    let missing = missing_tuning();
    if let (false, Ok(program)) = (missing.is_empty(), std::env::current_exe()) {
        let _ = Command::new(program).args(std::env::args_os().skip(1)).envs(missing).exec();
    }
}

/// All memory, or the container's limit.
pub fn memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let total = system.total_memory();
    system.cgroup_limits().map_or(total, |limits| limits.total_memory.min(total))
}

/// With `~/` as the user's home.
pub fn expand(path: &str) -> PathBuf {
    path.strip_prefix("~/").zip(dirs::home_dir()).map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

/// Where a path leads that is written in this file.
pub fn beside(file: &Path, path: &str) -> PathBuf {
    std::path::absolute(file).unwrap_or_else(|_| file.into()).with_file_name("").join(expand(path))
}

pub struct Disk {
    pub device: u64,
    pub free: u64,
}

/// The file system on which `path` is, or would be made.
pub fn disk(path: &Path) -> Option<Disk> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|path| path.exists())?;
    let figures = rustix::fs::statvfs(existing).ok()?;
    Some(Disk { device: existing.metadata().ok()?.dev(), free: figures.f_bavail * figures.f_frsize })
}

/// Of a file, or of all the files in a folder.
pub fn size(path: &Path) -> u64 {
    let files = walkdir::WalkDir::new(path).into_iter().flatten().filter_map(|entry| entry.metadata().ok());
    files.filter(fs::Metadata::is_file).map(|file| file.len()).sum()
}

/// The most that this process has held since the last call, mapped files included. Linux only.
pub fn take_peak_memory() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"))?;
    // Where the reset is not allowed, later steps show the peak so far.
    let _ = fs::write("/proc/self/clear_refs", "5");
    Some(kib.parse::<u64>().ok()? << 10)
}

/// Changes whenever a file's contents may have. The status time catches a restored modification time.
pub fn stamp(path: &Path) -> std::io::Result<String> {
    let file = path.metadata()?;
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    Ok(format!("{} {} {times:?}", file.ino(), file.len()))
}

/// Each build and replica holds files open, and the usual soft limit is 1,024.
pub fn allow_more_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(1 << 16);
    // Without it, only very many jobs at once would notice.
    let _ =
        setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|now| now.max(wanted)), ..limit });
}
