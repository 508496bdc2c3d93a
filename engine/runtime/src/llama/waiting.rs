//! How llama.cpp's threads wait for each other, which they do hundreds of times in a step. To sleep each time is slow,
//! and to spin is far slower where processors are shared. OpenMP fixes its choice before `main`, so it is told to sleep
//! early, and the threads spin here first, until that has been in vain a few times in a step.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Two steps at once in one process mix these counts up, which costs no more than their vain spins.
static ARRIVALS: AtomicUsize = AtomicUsize::new(0);
static VAIN_SPINS: AtomicUsize = AtomicUsize::new(0);

pub(super) fn begin_step() {
    ARRIVALS.store(0, Relaxed);
    VAIN_SPINS.store(0, Relaxed);
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod openmp {
    use std::ffi::{c_int, c_void};
    use std::sync::LazyLock;
    use std::time::{Duration, Instant};

    use super::*;

    const PATIENCE: Duration = Duration::from_micros(500);
    const MAX_VAIN_SPINS: usize = 4;

    unsafe extern "C" {
        safe fn omp_get_num_threads() -> c_int;
    }

    /// The linker takes this one for ggml. It only delays the call of OpenMP's, so no result depends on it.
    #[unsafe(no_mangle)]
    extern "C" fn GOMP_barrier() {
        // SAFETY: the name is a C string. OpenMP's function has this type, and null becomes `None`.
        static BARRIER: LazyLock<Option<extern "C" fn()>> = LazyLock::new(|| unsafe {
            let found = libc::dlsym(libc::RTLD_NEXT, c"GOMP_barrier".as_ptr());
            std::mem::transmute::<*mut c_void, Option<extern "C" fn()>>(found)
        });
        let threads = omp_get_num_threads() as usize;
        let (all, start) = ((ARRIVALS.fetch_add(1, Relaxed) + 1).next_multiple_of(threads), Instant::now());
        while ARRIVALS.load(Relaxed) < all && VAIN_SPINS.load(Relaxed) < MAX_VAIN_SPINS * (threads - 1) {
            if start.elapsed() > PATIENCE {
                VAIN_SPINS.fetch_add(1, Relaxed);
                break;
            }
            std::hint::spin_loop();
        }
        BARRIER.expect("libgomp is a shared library")();
    }

    #[test]
    fn a_slow_thread_is_waited_for_and_ends_the_spinning() {
        unsafe extern "C" {
            fn GOMP_parallel(work: extern "C" fn(*mut c_void), data: *mut c_void, threads: u32, flags: u32);
            safe fn omp_get_thread_num() -> c_int;
        }
        static DONE: AtomicUsize = AtomicUsize::new(0);
        static EARLY: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn work(_: *mut c_void) {
            for round in 1..=20 {
                if omp_get_thread_num() == 0 {
                    std::thread::sleep(4 * PATIENCE);
                    DONE.store(round, Relaxed);
                }
                GOMP_barrier();
                EARLY.fetch_add(usize::from(DONE.load(Relaxed) < round), Relaxed);
            }
        }
        begin_step();
        // SAFETY: the work reads no data.
        unsafe { GOMP_parallel(work, std::ptr::null_mut(), 2, 0) };
        assert_eq!((DONE.load(Relaxed), EARLY.load(Relaxed)), (20, 0));
        assert!(VAIN_SPINS.load(Relaxed) <= MAX_VAIN_SPINS);
    }
}
