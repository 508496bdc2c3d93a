//! How llama.cpp's threads wait for each other at a barrier, which they do hundreds of times in a step.
//!
//! Sleeping each time is slow, and spinning is far slower where processors are shared. OpenMP fixes its choice between
//! the two before `main` runs, so it is told to sleep early. The threads spin here before they enter OpenMP's barrier.
//! Once spinning has timed out a few times in a step, they stop spinning for the rest of that step.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The counts for one step.
struct BarrierCounts {
    /// How often a thread has reached a barrier.
    arrivals: AtomicUsize,
    /// How often a thread has given up spinning.
    timeouts: AtomicUsize,
}

/// Two steps that run at once in one process share these counts and disturb them. At worst, that wastes some spinning.
static COUNTS: BarrierCounts = BarrierCounts::new();

impl BarrierCounts {
    const fn new() -> Self {
        Self { arrivals: AtomicUsize::new(0), timeouts: AtomicUsize::new(0) }
    }

    fn reset(&self) {
        self.arrivals.store(0, Relaxed);
        self.timeouts.store(0, Relaxed);
    }
}

pub(super) fn begin_step() {
    COUNTS.reset();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod openmp {
    use std::ffi::{c_int, c_void};
    use std::sync::LazyLock;
    use std::time::{Duration, Instant};

    use super::*;

    const SPIN_TIMEOUT: Duration = Duration::from_micros(500);
    /// After this many timeouts for each waiting thread, no thread spins for the rest of the step.
    const MAX_TIMEOUTS: usize = 4;

    unsafe extern "C" {
        safe fn omp_get_num_threads() -> c_int;
    }

    impl BarrierCounts {
        /// Counts this thread's arrival, and spins until all `threads` have arrived or `has_timed_out` says so.
        fn arrive_and_spin(&self, threads: usize, mut has_timed_out: impl FnMut() -> bool) {
            let arrivals = self.arrivals.fetch_add(1, Relaxed) + 1;
            let arrivals_when_complete = arrivals.next_multiple_of(threads);
            let max_timeouts = MAX_TIMEOUTS * (threads - 1);
            while self.arrivals.load(Relaxed) < arrivals_when_complete
                && self.timeouts.load(Relaxed) < max_timeouts
            {
                if has_timed_out() {
                    self.timeouts.fetch_add(1, Relaxed);
                    return;
                }
                std::hint::spin_loop();
            }
        }
    }

    /// The linker gives ggml this function in place of OpenMP's barrier. It spins and then calls the real barrier, so
    /// it affects only timing, and no result.
    #[unsafe(no_mangle)]
    extern "C" fn GOMP_barrier() {
        // SAFETY: The name is a C string. OpenMP's function has this type, and null becomes `None`.
        static OPENMP_BARRIER: LazyLock<Option<extern "C" fn()>> = LazyLock::new(|| unsafe {
            let function = libc::dlsym(libc::RTLD_NEXT, c"GOMP_barrier".as_ptr());
            std::mem::transmute::<*mut c_void, Option<extern "C" fn()>>(function)
        });
        let start = Instant::now();
        COUNTS.arrive_and_spin(omp_get_num_threads() as usize, || start.elapsed() > SPIN_TIMEOUT);
        OPENMP_BARRIER.expect("libgomp is a shared library")();
    }

    #[test]
    fn a_thread_spins_until_the_other_arrives() {
        let counts = BarrierCounts::new();
        let mut spins = 0;
        counts.arrive_and_spin(2, || {
            spins += 1;
            if spins == 10 {
                counts.arrive_and_spin(2, || panic!("the last thread has nothing to wait for"));
            }
            spins > 10
        });
        assert_eq!(spins, 10);
        assert_eq!(counts.timeouts.load(Relaxed), 0);
    }

    #[test]
    fn timeouts_end_the_spinning_until_the_next_step() {
        let counts = BarrierCounts::new();
        for _step in 0..2 {
            counts.reset();
            for _barrier in 0..20 {
                counts.arrive_and_spin(2, || true);
                counts.arrive_and_spin(2, || true);
            }
            assert_eq!(counts.timeouts.load(Relaxed), MAX_TIMEOUTS);
            counts.reset();
            assert_eq!(counts.timeouts.load(Relaxed), 0);
        }
    }

    #[test]
    fn the_barrier_spins_first_and_then_waits_for_a_late_thread() {
        unsafe extern "C" {
            fn GOMP_parallel(work: extern "C" fn(*mut c_void), data: *mut c_void, threads: u32, flags: u32);
            safe fn omp_get_thread_num() -> c_int;
        }
        const ROUNDS: usize = 20;
        static LATE_THREADS_ROUND: AtomicUsize = AtomicUsize::new(0);
        static EARLY_EXITS: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn work(_: *mut c_void) {
            for round in 1..=ROUNDS {
                if omp_get_thread_num() == 0 {
                    // This thread arrives only when the other has given up spinning. The deadline just turns a hang
                    // into a failure.
                    let deadline = Instant::now() + Duration::from_secs(10);
                    while COUNTS.timeouts.load(Relaxed) < round.min(MAX_TIMEOUTS) && Instant::now() < deadline
                    {
                        std::thread::yield_now();
                    }
                    assert!(
                        COUNTS.timeouts.load(Relaxed) >= round.min(MAX_TIMEOUTS),
                        "the other thread did not spin"
                    );
                    LATE_THREADS_ROUND.store(round, Relaxed);
                }
                GOMP_barrier();
                if LATE_THREADS_ROUND.load(Relaxed) < round {
                    EARLY_EXITS.fetch_add(1, Relaxed);
                }
            }
        }
        begin_step();
        // SAFETY: The work reads no data.
        unsafe { GOMP_parallel(work, std::ptr::null_mut(), 2, 0) };
        assert_eq!(LATE_THREADS_ROUND.load(Relaxed), ROUNDS);
        assert_eq!(EARLY_EXITS.load(Relaxed), 0);
        assert_eq!(COUNTS.timeouts.load(Relaxed), MAX_TIMEOUTS);
    }
}
