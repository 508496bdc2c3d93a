//! Attention over a KV cache, with grouped heads, any mask, a soft cap and sinks. All sums are in 32-bit floats.

mod cache;
mod mask;
mod softmax;
mod streamed;
#[cfg(test)]
mod tests;
mod tiled;

use std::ops::Range;

use self::cache::{CacheType, F16, Q4_0, Q8_0};
use self::mask::Visibility;
use crate::InstructionSet;
use crate::isa::{Isa, for_instruction_set};
use crate::threads::{Division, Thread, share};

/// The widths of keys and values must be multiples of this.
pub const WIDTH_MULTIPLE: usize = 16;
/// The keys and values of a head become floats once for at most this many queries.
const MAX_QUERIES_PER_JOB: usize = 512;

#[derive(Debug, Clone, Copy)]
pub enum CacheFormat {
    F16,
    Q8_0,
    Q4_0,
}

/// An array with an entry for each token or cell, and each head. The strides are in bytes.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *const u8,
    pub position_stride: usize,
    pub head_stride: usize,
}

impl Strided {
    #[inline(always)]
    fn at(&self, position: usize, head: usize) -> *const u8 {
        self.start.wrapping_add(position * self.position_stride + head * self.head_stride)
    }
}

#[derive(Clone, Copy)]
pub struct Attention {
    pub tokens: usize,
    pub cells: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The queries are 32-bit floats.
    pub queries: Strided,
    pub keys: Strided,
    pub values: Strided,
    pub format: CacheFormat,
    /// For each token, a row of 16-bit floats that are added to its scores.
    pub mask: Option<Strided>,
    /// A score for each head.
    pub sinks: Option<*const f32>,
    pub scale: f32,
    /// Zero means none.
    pub soft_cap: f32,
    /// The results follow each other by token and then by head.
    pub output: *mut f32,
}

enum Job {
    Tiled { tokens: Range<usize>, kv_head: usize },
    Streamed { tokens: Range<usize>, heads: Range<usize> },
}

/// Does this thread's share of several streams, which differ only in their data.
pub unsafe fn compute(streams: &[Attention], set: InstructionSet, thread: &dyn Thread) {
    for_instruction_set!(set, compute_with(streams, thread));
}

impl Attention {
    /// How many query heads share a KV head.
    #[inline(always)]
    fn group_size(&self) -> usize {
        self.heads / self.kv_heads
    }

    #[inline(always)]
    unsafe fn output_of(&self, token: usize, head: usize) -> *mut f32 {
        self.output.add((token * self.heads + head) * self.value_width)
    }

    /// The number of threads decides only how the heads are divided, which changes no head's result.
    fn jobs(&self, runs: Vec<Range<usize>>, min_tiled_queries: usize, thread_count: usize) -> Vec<Job> {
        let shares_of_heads = thread_count.min(self.heads);
        let tokens_per_job = (MAX_QUERIES_PER_JOB / self.group_size()).max(1);
        let mut jobs = Vec::new();
        for run in runs {
            if run.len() * self.group_size() < min_tiled_queries {
                for index in 0..shares_of_heads {
                    let heads =
                        self.heads * index / shares_of_heads..self.heads * (index + 1) / shares_of_heads;
                    jobs.push(Job::Streamed { tokens: run.clone(), heads });
                }
                continue;
            }
            // Later tokens see more cells, and the largest jobs should start first.
            for start in run.clone().step_by(tokens_per_job).rev() {
                let tokens = start..run.end.min(start + tokens_per_job);
                jobs.extend((0..self.kv_heads).map(|kv_head| Job::Tiled { tokens: tokens.clone(), kv_head }));
            }
        }
        jobs
    }
}

unsafe fn compute_with<I: Isa>(streams: &[Attention], thread: &dyn Thread) {
    match streams.first().map(|first| first.format) {
        Some(CacheFormat::F16) => compute_jobs::<I, F16>(streams, thread),
        Some(CacheFormat::Q8_0) => compute_jobs::<I, Q8_0>(streams, thread),
        Some(CacheFormat::Q4_0) => compute_jobs::<I, Q4_0>(streams, thread),
        None => {}
    }
}

unsafe fn compute_jobs<I: Isa, C: CacheType>(streams: &[Attention], thread: &dyn Thread) {
    // A tile takes the same time however few of its lanes have a query.
    let min_tiled_queries = I::LANES / 4 + 2;
    let visibilities: Vec<Visibility> = streams.iter().map(|attention| Visibility::new(attention)).collect();
    let mut jobs = Vec::new();
    for (attention, visibility) in streams.iter().zip(&visibilities) {
        let own_jobs = attention.jobs(visibility.runs(attention.tokens), min_tiled_queries, thread.count());
        jobs.extend(own_jobs.into_iter().map(|job| (attention, visibility, job)));
    }
    let division = if jobs.len() <= thread.count() { Division::Fixed } else { Division::OnDemand };
    share(thread, jobs.len(), division, |index| match &jobs[index] {
        (attention, visibility, Job::Tiled { tokens, kv_head }) => {
            tiled::attend::<I, C>(attention, visibility, tokens.clone(), *kv_head);
        }
        (attention, visibility, Job::Streamed { tokens, heads }) => {
            let cells = visibility.seen_by_any(tokens.clone()).to_list();
            streamed::attend::<I, C>(attention, tokens.clone(), heads.clone(), &cells);
        }
    });
}
