//! The gate compares an engine with its reference, and reports what was proven.
//!
//! Each entry point has a module, which runs the checks in order and returns a [`Verdict`]:
//!
//! | module | entry point | checks |
//! |---|---|---|
//! | `embedded` | [`Gate::run`] | a GGUF engine, on the embedded runtime |
//! | `export` | [`Gate::simulate`] | an engine for another runtime |
//! | `adapter` | [`Gate::check_adapter`] | a LoRA adapter that is served beside an engine |
//! | `adopted` | [`GateSetup::adopt`] | an engine that was built elsewhere |
//!
//! The other modules hold the single checks, which docs/gate.md describes, and the types that they share.
//!
//! A *role* names a tensor by its place in the model, such as the query matrix of layer 3. A *ready* GGUF is one that
//! another tool made, so there is no checkpoint that it was compiled from.

mod activations;
mod adapter;
mod adopted;
mod architecture;
mod architectures;
mod calls;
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
mod prediction;
mod prompts;
mod reference_states;
mod replies;
mod reranker;
mod serving;
mod settings;
mod setup;
mod speed;
mod statistics;
mod tokenizer;
pub mod turns;
mod verdict;
mod weights;

pub use self::adopted::AdoptedEngine;
pub use self::check::{Check, CheckName, Ran};
pub use self::corpus::{Corpus, WINDOW_TOKENS};
pub use self::eval::cases::{Baseline, Case, Eval, Metric};
pub use self::eval::evaluation::Evaluation;
pub use self::export::{EndpointReply, ExportFormat, NextTokenProbes, RuntimeEndpoint, SimulatedVerdict};
pub use self::gate::{Gate, ReferenceWeights};
pub use self::limits::{Limits, Skip};
pub use self::observer::ProgressObserver;
pub use self::prompts::PromptCheck;
pub use self::setup::{GateSetup, TunedEngine};
pub use self::verdict::{Figures, Verdict};
pub use self::weights::folds::FoldedScales;
pub use self::weights::rounding::WeightTransforms;
