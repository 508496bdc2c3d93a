//! Enginery as its users meet it. The tests marked `ignore` are the slow suite: `scripts/test --slow`.

mod access;
mod cli;
mod compile;
mod fetch;
mod gate;
mod plan;
mod real;
mod reference;
mod schemas;
mod serve;
mod slow;
mod specs;
mod state;
mod streaming;
mod support;
mod watching;
