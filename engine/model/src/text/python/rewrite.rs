//! Puts filters into a template's source, where minijinja has no hook to make it treat numbers as Python does.
//!
//! No line break is added, so errors keep their line numbers.

use std::cmp::Reverse;
use std::ops::Range;

use minijinja::machinery::ast::{BinOp, BinOpKind, CompareOpKind, Expr, Spanned, UnaryOpKind};
use minijinja::machinery::{Span, parse};
use minijinja::syntax::SyntaxConfig;

use super::integers::{COMPARE_CHAIN, NEGATE, OPERATE};
use super::numbers::SPELLED;
use super::syntax_tree::expressions;

/// The filters that make text of whatever they are given.
const TEXT_FILTERS: [&str; 11] =
    ["join", "trim", "safe", "e", "escape", "upper", "lower", "title", "capitalize", "replace", "pprint"];

#[derive(Clone, Copy, PartialEq)]
pub enum Operators {
    /// They stay minijinja's own, which is faster: `a ~ b` becomes `a|__spelled ~ b|__spelled`.
    Native,
    /// They take integers of any length: `a + b` becomes `a|__operate('+', b)`. A filter binds more tightly than
    /// any operator, so the order of operations stays only because all are rewritten.
    Exact,
}

struct Edit {
    range: Range<usize>,
    text: String,
    /// Where expressions end together, the inner one is closed first.
    depth: usize,
}

struct Rewriter<'a> {
    source: &'a str,
    edits: Vec<Edit>,
    /// Of the expression at hand.
    depth: usize,
}

/// A source that cannot be parsed stays as it is, for the compiler to say why.
pub fn rewrite(source: &str, syntax: SyntaxConfig, operators: Operators) -> String {
    let Ok(tree) = parse(source, "", syntax) else { return source.into() };
    let mut rewriter = Rewriter { source, edits: Vec::new(), depth: 0 };
    for (expression, depth) in expressions(&tree) {
        rewriter.depth = depth;
        match expression {
            // A filter's span starts at its name.
            Expr::Filter(filter) if filter.expr.is_some() && TEXT_FILTERS.contains(&filter.name) => {
                rewriter.insert(start(filter.span()), format!("{SPELLED}|"));
            }
            _ if operators == Operators::Exact => rewriter.make_exact(expression),
            Expr::BinOp(operation) if matches!(operation.op, BinOpKind::Concat) => {
                rewriter.spell_operand(&operation.left, rewriter.operator_after(&operation.left));
                rewriter.spell_operand(&operation.right, end(operation.span()));
            }
            _ => {}
        }
    }
    rewriter.finish()
}

impl Rewriter<'_> {
    /// `after` lies past any parentheses around the operand of `~`.
    fn spell_operand(&mut self, operand: &Expr, after: usize) {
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
        self.insert(after, format!("|{SPELLED}"));
    }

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
                    self.call(OPERATE, &[(&operation.left, symbol)], operation.span());
                } else if let Some(symbol) = comparison_symbol(operation) {
                    self.call(COMPARE_CHAIN, &[(&operation.left, symbol)], operation.span());
                }
            }
            Expr::Compare(chain) => {
                let lefts = [&chain.expr].into_iter().chain(chain.ops.iter().map(|step| &step.expr));
                let steps = lefts.zip(&chain.ops).map(|(left, step)| Some((left, chained_symbol(&step.op)?)));
                if let Some(steps) = steps.collect::<Option<Vec<_>>>() {
                    self.call(COMPARE_CHAIN, &steps, chain.span());
                }
            }
            _ => {}
        }
    }

    /// Each step is an operand and the operator after it. All but the first operand become the filter's arguments.
    fn call(&mut self, filter: &str, steps: &[(&Expr, &str)], whole: Span) {
        for (index, (left, symbol)) in steps.iter().enumerate() {
            let position = self.operator_after(left);
            let before = if index == 0 { format!("|{filter}(") } else { ",".into() };
            self.replace(position..position + symbol.len(), format!("{before}'{symbol}',"));
        }
        self.insert(end(whole), ")".into());
    }

    /// An expression's span leaves out the parentheses around it.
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

    fn finish(mut self) -> String {
        self.edits.sort_by_key(|edit| (edit.range.start, Reverse(edit.depth)));
        let (mut rewritten, mut done) = (String::new(), 0);
        for Edit { range, text, .. } in self.edits {
            rewritten += &self.source[done..range.start];
            rewritten += &text;
            done = range.end;
        }
        rewritten + &self.source[done..]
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
