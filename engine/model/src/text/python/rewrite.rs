//! Puts filters into a template's source, where minijinja has no hook to make it treat numbers as Python does.
//!
//! No line break is added, so errors keep their line numbers.

use std::cmp::Reverse;
use std::ops::Range;

use minijinja::machinery::ast::{BinOp, BinOpKind, CompareOpKind, Expr, Spanned, UnaryOpKind};
use minijinja::machinery::{Span, parse};
use minijinja::syntax::SyntaxConfig;

use super::integers::{COMPARE_CHAIN, NEGATE, OPERATE};
use super::numbers::PRINTABLE;
use super::syntax_tree::expressions;

/// The filters that make text of whatever they are given.
const TEXT_FILTERS: [&str; 11] =
    ["join", "trim", "safe", "e", "escape", "upper", "lower", "title", "capitalize", "replace", "pprint"];

/// What becomes of a template's operators.
#[derive(Clone, Copy, PartialEq)]
pub enum Operators {
    /// The operators stay minijinja's own, which is faster: `a ~ b` becomes `a|__spelled ~ b|__spelled`.
    Native,
    /// The operators take integers of any length: `a + b` becomes `a|__operate('+', b)`. A filter binds more tightly
    /// than any operator, so the order of operations stays only because all are rewritten.
    Exact,
}

/// Replaces a range of the source with a text.
struct Edit {
    range: Range<usize>,
    text: String,
    /// The depth of its expression. Where expressions end together, the inner one is closed first.
    depth: usize,
}

struct Rewriter<'a> {
    source: &'a str,
    edits: Vec<Edit>,
    /// The depth of the expression that is being rewritten.
    depth: usize,
}

/// Returns the rewritten source. One that cannot be parsed stays as it is, so that the compiler can say why.
pub fn rewrite(source: &str, syntax: SyntaxConfig, operators: Operators) -> String {
    let Ok(tree) = parse(source, "", syntax) else { return source.into() };
    let mut rewriter = Rewriter { source, edits: Vec::new(), depth: 0 };
    for (expression, depth) in expressions(&tree) {
        rewriter.depth = depth;
        match expression {
            // A filter's span starts at its name.
            Expr::Filter(filter) if filter.expr.is_some() && TEXT_FILTERS.contains(&filter.name) => {
                rewriter.insert(start(filter.span()), format!("{PRINTABLE}|"));
            }
            _ if operators == Operators::Exact => rewriter.make_exact(expression),
            Expr::BinOp(operation) if matches!(operation.op, BinOpKind::Concat) => {
                rewriter.make_operand_printable(&operation.left, rewriter.operator_after(&operation.left));
                rewriter.make_operand_printable(&operation.right, end(operation.span()));
            }
            _ => {}
        }
    }
    rewriter.finish()
}

impl Rewriter<'_> {
    /// Passes an operand of `~` through the filter that prints floats. `after` lies past any parentheses around it.
    fn make_operand_printable(&mut self, operand: &Expr, after: usize) {
        match operand {
            Expr::Const(constant) if !constant.value.is_number() => return,
            Expr::BinOp(inner) if matches!(inner.op, BinOpKind::Concat) => return,
            // Without parentheses, the filter would take only the last factor of a product.
            Expr::BinOp(inner) if arithmetic_symbol(inner).is_some() => {
                self.insert(start(inner.span()), "(".into());
                self.insert(end(inner.span()), ")".into());
            }
            _ => {}
        }
        self.insert(after, format!("|{PRINTABLE}"));
    }

    /// Replaces an expression's operator with a filter that takes integers of any length.
    fn make_exact(&mut self, expression: &Expr) {
        match expression {
            Expr::UnaryOp(unary)
                if matches!(unary.op, UnaryOpKind::Neg) && !matches!(unary.expr, Expr::Const(_)) =>
            {
                let sign = start(unary.span());
                self.replace(sign..sign + 1, "(".into());
                self.insert(end(unary.span()), format!("|{NEGATE})"));
            }
            Expr::BinOp(operation) => {
                if let Some(symbol) = arithmetic_symbol(operation) {
                    self.replace_with_filter(OPERATE, &[(&operation.left, symbol)], operation.span());
                } else if let Some(symbol) = comparison_symbol(operation) {
                    self.replace_with_filter(COMPARE_CHAIN, &[(&operation.left, symbol)], operation.span());
                }
            }
            Expr::Compare(chain) => {
                let lefts = [&chain.expr].into_iter().chain(chain.ops.iter().map(|step| &step.expr));
                let steps = lefts.zip(&chain.ops).map(|(left, step)| Some((left, chained_symbol(&step.op)?)));
                if let Some(steps) = steps.collect::<Option<Vec<_>>>() {
                    self.replace_with_filter(COMPARE_CHAIN, &steps, chain.span());
                }
            }
            _ => {}
        }
    }

    /// Rewrites `a op b` as `a|filter('op', b)`. Each step is an operand and the operator after it.
    fn replace_with_filter(&mut self, filter: &str, steps: &[(&Expr, &str)], span: Span) {
        for (index, (left, symbol)) in steps.iter().enumerate() {
            let position = self.operator_after(left);
            let opening = if index == 0 { format!("|{filter}(") } else { ",".into() };
            self.replace(position..position + symbol.len(), format!("{opening}'{symbol}',"));
        }
        self.insert(end(span), ")".into());
    }

    /// The position of the operator that follows an operand. An expression's span leaves out the parentheses around
    /// it.
    fn operator_after(&self, operand: &Expr) -> usize {
        let rest = &self.source[end(operand.span())..];
        self.source.len() - rest.trim_start_matches(|c: char| c.is_whitespace() || c == ')' || c == ',').len()
    }

    fn insert(&mut self, position: usize, text: String) {
        self.replace(position..position, text);
    }

    fn replace(&mut self, range: Range<usize>, text: String) {
        self.edits.push(Edit { range, text, depth: self.depth });
    }

    /// Applies the edits.
    fn finish(mut self) -> String {
        self.edits.sort_by_key(|edit| (edit.range.start, Reverse(edit.depth)));
        let mut rewritten = String::new();
        let mut copied = 0;
        for Edit { range, text, .. } in self.edits {
            rewritten += &self.source[copied..range.start];
            rewritten += &text;
            copied = range.end;
        }
        rewritten + &self.source[copied..]
    }
}

fn start(span: Span) -> usize {
    span.start_offset as usize
}

fn end(span: Span) -> usize {
    span.end_offset as usize
}

fn arithmetic_symbol(operation: &Spanned<BinOp>) -> Option<&'static str> {
    Some(match operation.op {
        BinOpKind::Add => "+",
        BinOpKind::Sub => "-",
        BinOpKind::Mul => "*",
        BinOpKind::Div => "/",
        BinOpKind::FloorDiv => "//",
        BinOpKind::Rem => "%",
        BinOpKind::Pow => "**",
        BinOpKind::Concat => "~",
        _ => return None,
    })
}

fn comparison_symbol(operation: &Spanned<BinOp>) -> Option<&'static str> {
    Some(match operation.op {
        BinOpKind::Eq => "==",
        BinOpKind::Ne => "!=",
        BinOpKind::Lt => "<",
        BinOpKind::Lte => "<=",
        BinOpKind::Gt => ">",
        BinOpKind::Gte => ">=",
        _ => return None,
    })
}

fn chained_symbol(operator: &CompareOpKind) -> Option<&'static str> {
    Some(match operator {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In | CompareOpKind::NotIn => return None,
    })
}
