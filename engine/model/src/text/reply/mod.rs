//! Reads a model's reasoning and tool calls out of its reply.
//!
//! There is one parser for all models. What differs between them is data, a [`ReplySyntax`], which is derived from the
//! chat template: a template writes a turn as the model has learnt to write it.

mod arguments;
mod calls;
mod derive;
mod known;
mod literal;
mod markers;
mod parser;
mod pattern;
mod response_template;
mod scanner;
mod schema;
mod shape;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

pub use self::calls::{ArgumentSyntax, CallSyntax, PairSyntax, ValueForm, ValueKind};
pub(super) use self::derive::Derivation;
pub use self::derive::SampleCalls;
pub(super) use self::known::{default_calls, known_calls};
pub use self::parser::{AnswerFinder, Call, ParsedReply, ReplyParser, Segment};
pub use self::pattern::{Hole, Part, Pattern};
pub(super) use self::response_template::ResponseTemplate;
pub(super) use self::schema::type_of;
pub use self::schema::{Schema, Spelling};
pub use self::shape::{ReplyShape, Tool};
pub use self::syntax::{Enclosure, ReplySyntax};
