//! The allocator's heaps.

/// glibc gives threads up to eight heaps for each processor, and each keeps the most that it has held.
/// Work that lands on any thread of a pool so ends up holding its memory many times over.
pub fn limit_heaps(count: usize) {
    // SAFETY: it only sets a number in the allocator, under the allocator's lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, count.try_into().unwrap_or(libc::c_int::MAX));
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    let _ = count;
}

/// glibc keeps freed blocks of up to 32 MB that lie among used ones, and other threads cannot use them.
pub fn trim_heaps() {
    // SAFETY: it only gives free pages back, under the allocator's locks.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
