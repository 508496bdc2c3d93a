//! The gate compares an engine with its reference, and reports what was proven.
//!
//! Each entry point has a module, which runs the checks in order and returns a [`Verdict`]:
//!
//! | module | entry point | checks |
//! |---|---|---|
//! | `embedded` | [`Gate::run`] | a GGUF engine, on the embedded runtime |
//! | `export` | [`Gate::simulate`] | an engine for another runtime |
//! | `adapter` | [`Gate::adapter`] | a LoRA adapter that is served beside an engine |
//! | `adopted` | [`Trial::adopt`] | an engine that was built elsewhere |
//!
//! The other modules hold the single checks, which docs/gate.md describes, and the types that they share.

mod activations;
mod adapter;
mod adopted;
mod check;
mod context;
mod corpus;
mod damage;
mod decode;
mod embedded;
mod embeddings;
mod engine_file;
mod eval;
mod export;
mod finite;
mod gate;
mod limits;
mod logits;
mod observer;
mod reference_states;
mod replies;
mod serving;
mod settings;
mod setup;
mod speed;
mod statistics;
mod tokenizer;
pub mod turns;
mod verdict;
mod weights;

pub use self::adopted::Adopted;
pub use self::check::{Check, Name, Ran};
pub use self::corpus::{Corpus, WINDOW};
pub use self::eval::cases::{Baseline, Case, Eval, Metric};
pub use self::eval::evaluation::Evaluation;
pub use self::export::{Choices, Endpoint, Export, Reply, Simulated};
pub use self::gate::{Gate, Known};
pub use self::limits::{Limits, Prompt, Skip};
pub use self::observer::Observer;
pub use self::setup::{Trial, Tuned};
pub use self::verdict::{Figures, Verdict};
pub use self::weights::folds::Folds;
pub use self::weights::rounding::Leeway;
