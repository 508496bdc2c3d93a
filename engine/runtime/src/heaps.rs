//! Settings of glibc's allocator that keep memory use down. With another allocator, they do nothing.

/// Limits the number of heaps. By default glibc makes up to eight for each processor, and each keeps its peak size,
/// so work that can land on any thread of a pool ends up holding its memory many times over.
pub fn limit_heaps(count: usize) {
    // SAFETY: The call only sets a number in the allocator, under the allocator's lock.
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
    if std::env::var("GLIBC_TUNABLES").is_ok_and(|tunables| tunables.contains("_threshold=")) {
        return;
    }
    // SAFETY: The call only sets numbers in the allocator, under the allocator's lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        const LARGE_BYTES: libc::c_int = 4 << 20;
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES);
        // A fixed mmap threshold also stops glibc from raising the trim threshold, so that is set too. At its initial
        // 128 kB, a heap would shrink and grow again for most blocks.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGE_BYTES);
    }
}

/// Returns free memory to the system. Otherwise glibc keeps freed blocks that lie among used ones, where other
/// threads cannot use them.
pub fn trim_heaps() {
    // SAFETY: The call only gives free pages back, under the allocator's locks.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
