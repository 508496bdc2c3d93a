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

/// Gives each block of 4 MB or more a mapping of its own, which goes back to the system when it is freed.
/// glibc would raise that size to 32 MB, and a model's activations would then leave more gaps with each layer.
pub fn map_large_blocks() {
    if std::env::var("GLIBC_TUNABLES").is_ok_and(|own| own.contains("_threshold=")) {
        return;
    }
    // SAFETY: it only sets numbers in the allocator, under the allocator's lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        const LARGE_BYTES: libc::c_int = 4 << 20;
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES);
        // This one stops rising too. At its first 128 kB, a heap would shrink and grow for most blocks.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGE_BYTES);
    }
}

/// glibc keeps freed blocks that lie among used ones, and other threads cannot use them.
pub fn trim_heaps() {
    // SAFETY: it only gives free pages back, under the allocator's locks.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
