//! The reasoning and the tool calls in a reply: how they are parsed, and how a grammar enforces them.

mod grammar;
mod parser;
mod shape;

pub use self::grammar::build_grammar;
pub use self::parser::{ReplyParser, Segment};
pub use self::shape::ReplyShape;
