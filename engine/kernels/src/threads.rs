//! The threads that compute one op together, and the memory that each keeps for itself.

use std::cell::RefCell;

/// One of the threads. All of them call the same kernel with the same arguments.
pub trait Thread {
    fn index(&self) -> usize;
    fn count(&self) -> usize;
    /// Waits for all threads, and then starts the counter of [`Self::take_next`] at zero.
    fn synchronize(&self);
    fn take_next(&self) -> usize;
}

/// How work is divided among threads.
#[derive(Clone, Copy, PartialEq)]
pub enum Division {
    /// Each thread takes a run of items. That needs no barrier, and a thread reads memory in one stream.
    Fixed,
    /// Each thread takes the next item when it is free, after a barrier. A slow thread then holds up no other.
    OnDemand,
}

/// Calls `work` for this thread's share of the items.
pub fn share(thread: &dyn Thread, items: usize, division: Division, work: impl FnMut(usize)) {
    match division {
        Division::Fixed => {
            (items * thread.index() / thread.count()..items * (thread.index() + 1) / thread.count())
                .for_each(work);
        }
        Division::OnDemand => {
            thread.synchronize();
            std::iter::repeat_with(|| thread.take_next()).take_while(|item| *item < items).for_each(work);
        }
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it is read through pointers")] [u8; 64]);

/// Calls `work` with one aligned area of each of these sizes in bytes. Their contents are left over from earlier calls.
pub fn with_scratch<const N: usize>(sizes: [usize; N], work: impl FnOnce([*mut u8; N])) {
    thread_local! {
        static SCRATCH: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
    }
    let lines = sizes.map(|bytes| bytes.div_ceil(size_of::<CacheLine>()));
    SCRATCH.with_borrow_mut(|scratch| {
        let total = lines.iter().sum();
        if scratch.len() < total {
            scratch.resize(total, CacheLine([0; 64]));
        }
        let mut next = scratch.as_mut_ptr();
        work(lines.map(|count| {
            let area = next.cast();
            next = next.wrapping_add(count);
            area
        }));
    });
}

/// Runs a kernel on real threads, as ggml would.
#[cfg(test)]
pub fn run_on_threads(count: usize, kernel: impl Fn(&dyn Thread)) {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    struct Team<F> {
        count: usize,
        barrier: Barrier,
        next: AtomicUsize,
        kernel: F,
    }
    // SAFETY: A kernel is made to be run by several threads on the same pointers.
    unsafe impl<F> Sync for Team<F> {}

    impl<F> Thread for (usize, &Team<F>) {
        fn index(&self) -> usize {
            self.0
        }
        fn count(&self) -> usize {
            self.1.count
        }
        fn synchronize(&self) {
            self.1.barrier.wait();
            self.1.next.store(0, Ordering::Relaxed);
            self.1.barrier.wait();
        }
        fn take_next(&self) -> usize {
            self.1.next.fetch_add(1, Ordering::Relaxed)
        }
    }

    let team = &Team { count, barrier: Barrier::new(count), next: AtomicUsize::new(0), kernel };
    std::thread::scope(|scope| {
        for index in 0..count {
            scope.spawn(move || {
                let thread = (index, team);
                (thread.1.kernel)(&thread)
            });
        }
    });
}
