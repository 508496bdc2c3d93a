//! Facts about this machine, such as its cores, memory and disks, and this process's use of them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Resource, getrlimit, setrlimit};
use sysinfo::System;

/// The most open files that this process asks for.
const MAX_OPEN_FILES: u64 = 1 << 16;

/// Returns how many threads to compute on. That is the physical cores within the process's quota, because llama.cpp
/// gains nothing from a core's second thread.
pub fn threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    // Small virtual machines show two processors as one core, yet gain from both. So up to four processors are used
    // whatever the number of cores.
    System::physical_core_count().map_or(allowed, |cores| cores.max(4).min(allowed))
}

/// Divides the threads among replicas. If each took all of them, they would wait for each other at every step.
pub fn threads_per_replica(replicas: usize) -> usize {
    (threads() / replicas.max(1)).max(1)
}

/// Returns how many plans and digests one process works on at once.
pub fn max_concurrent_reads() -> usize {
    threads().clamp(2, 8)
}

/// Returns the environment variables that speed up an engine and that the user has not set. Libraries read them before
/// `main`, so they only take effect in a new process.
pub fn missing_tuning_variables() -> Vec<(&'static str, &'static str)> {
    let tuning = [
        // llama.cpp's threads spin while they wait for each other. With OpenMP's default count, two
        // engines that share the processors are each over twenty times slower than one alone.
        ("GOMP_SPINCOUNT", "500"),
        // Without huge pages, page faults take a tenth of a build.
        ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
    ];
    tuning.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()).collect()
}

/// Executes this program again with the missing tuning variables set. If that fails, the process goes on without them.
pub fn reexec_with_tuning() {
    let variables = missing_tuning_variables();
    if !variables.is_empty()
        && let Ok(program) = std::env::current_exe()
    {
        let _ = Command::new(program).args(std::env::args_os().skip(1)).envs(variables).exec();
    }
}

/// Returns the machine's memory in bytes, or the container's limit if that is lower.
pub fn total_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let total = system.total_memory();
    system.cgroup_limits().map_or(total, |limits| limits.total_memory.min(total))
}

/// Replaces a leading `~/` with the user's home folder.
pub fn expand_home(path: &str) -> PathBuf {
    if let Some(rest) = path.strip_prefix("~/")
        && let Some(home) = dirs::home_dir()
    {
        return home.join(rest);
    }
    path.into()
}

/// Resolves a path that is written in `file`. A relative path starts at that file's folder.
pub fn resolve_relative_to_file(file: &Path, path: &str) -> PathBuf {
    let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
    let folder = file.with_file_name("");
    folder.join(expand_home(path))
}

/// A file system.
pub struct Disk {
    /// The device number, which tells whether two paths share the file system.
    pub device: u64,
    /// The bytes that this user can still write.
    pub free: u64,
}

/// Returns the file system that holds `path`, or that would hold it once it is created.
pub fn disk(path: &Path) -> Option<Disk> {
    let path = std::path::absolute(path).ok()?;
    let existing_ancestor = path.ancestors().find(|ancestor| ancestor.exists())?;
    let stats = rustix::fs::statvfs(existing_ancestor).ok()?;
    let device = existing_ancestor.metadata().ok()?.dev();
    Some(Disk { device, free: stats.f_bavail * stats.f_frsize })
}

/// Returns the size in bytes of a file, or of all the files in a folder.
pub fn total_file_size(path: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(path).into_iter().flatten();
    let metadata = entries.filter_map(|entry| entry.metadata().ok());
    metadata.filter(fs::Metadata::is_file).map(|file| file.len()).sum()
}

/// Returns this process's peak resident memory since the last call, including mapped files. It works only on Linux.
pub fn take_peak_memory() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let peak_kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"))?;
    // Writing 5 resets the peak. Where that is not allowed, later calls return the peak since the start.
    let _ = fs::write("/proc/self/clear_refs", "5");
    Some(peak_kib.parse::<u64>().ok()? << 10)
}

/// Returns a text that changes whenever the file's contents may have changed. It includes the status change time, which
/// catches a write whose modification time was set back.
pub fn file_stamp(path: &Path) -> std::io::Result<String> {
    let metadata = path.metadata()?;
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
    Ok(format!("{} {} {times:?}", metadata.ino(), metadata.len()))
}

/// Raises the soft limit on open files. It is usually 1,024, and each build and replica holds some.
pub fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES);
    limit.current = limit.current.map(|current| current.max(wanted));
    // A failure only matters with very many jobs at once.
    let _ = setrlimit(Resource::Nofile, limit);
}
