//! Lists the expressions of a parsed template. Nothing here recurses, as a long sum makes a deep tree.

use minijinja::machinery::ast::{Call, CallArg, Expr, Stmt};

/// Every expression, inner ones too, each with the number of expressions around it.
pub fn expressions<'a, 's>(template: &'a Stmt<'s>) -> Vec<(&'a Expr<'s>, usize)> {
    let mut listed = Vec::new();
    let mut statements = vec![template];
    while let Some(statement) = statements.pop() {
        let (top_level, bodies) = children(statement);
        listed.extend(top_level.into_iter().map(|expression| (expression, 0)));
        statements.extend(bodies.into_iter().flatten());
    }
    let mut next = 0;
    while let Some(&(expression, depth)) = listed.get(next) {
        listed.extend(operands(expression).into_iter().map(|operand| (operand, depth + 1)));
        next += 1;
    }
    listed
}

/// The expressions and the bodies that a statement directly holds.
fn children<'a, 's>(statement: &'a Stmt<'s>) -> (Vec<&'a Expr<'s>>, Vec<&'a Vec<Stmt<'s>>>) {
    match statement {
        Stmt::Template(node) => (vec![], vec![&node.children]),
        Stmt::EmitExpr(node) => (vec![&node.expr], vec![]),
        Stmt::ForLoop(node) => {
            ([&node.iter].into_iter().chain(&node.filter_expr).collect(), vec![&node.body, &node.else_body])
        }
        Stmt::IfCond(node) => (vec![&node.expr], vec![&node.true_body, &node.false_body]),
        Stmt::WithBlock(node) => {
            (node.assignments.iter().map(|(_, value)| value).collect(), vec![&node.body])
        }
        Stmt::Set(node) => (vec![&node.expr], vec![]),
        Stmt::SetBlock(node) => (node.filter.iter().collect(), vec![&node.body]),
        Stmt::AutoEscape(node) => (vec![&node.enabled], vec![&node.body]),
        Stmt::FilterBlock(node) => (vec![&node.filter], vec![&node.body]),
        Stmt::Block(node) => (vec![], vec![&node.body]),
        Stmt::Macro(node) => (node.defaults.iter().collect(), vec![&node.body]),
        Stmt::CallBlock(node) => {
            let defaults = node.macro_decl.defaults.iter();
            (defaults.chain(call_operands(&node.call)).collect(), vec![&node.macro_decl.body])
        }
        Stmt::Do(node) => (call_operands(&node.call), vec![]),
        Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => (vec![], vec![]),
        // These statements refer to other templates, which a chat template cannot reach.
        Stmt::Import(_) | Stmt::FromImport(_) | Stmt::Extends(_) | Stmt::Include(_) => (vec![], vec![]),
    }
}

/// The expressions that an expression directly holds.
fn operands<'a, 's>(expression: &'a Expr<'s>) -> Vec<&'a Expr<'s>> {
    match expression {
        Expr::Var(_) | Expr::Const(_) => vec![],
        Expr::Slice(node) => {
            [&node.expr].into_iter().chain(&node.start).chain(&node.stop).chain(&node.step).collect()
        }
        Expr::UnaryOp(node) => vec![&node.expr],
        Expr::BinOp(node) => vec![&node.left, &node.right],
        Expr::Compare(node) => {
            [&node.expr].into_iter().chain(node.ops.iter().map(|step| &step.expr)).collect()
        }
        Expr::IfExpr(node) => {
            [&node.test_expr, &node.true_expr].into_iter().chain(&node.false_expr).collect()
        }
        Expr::Filter(node) => node.expr.iter().chain(node.args.iter().map(argument)).collect(),
        Expr::Test(node) => [&node.expr].into_iter().chain(node.args.iter().map(argument)).collect(),
        Expr::GetAttr(node) => vec![&node.expr],
        Expr::GetItem(node) => vec![&node.expr, &node.subscript_expr],
        Expr::Call(node) => call_operands(node),
        Expr::List(node) => node.items.iter().collect(),
        Expr::Tuple(node) => node.items.iter().collect(),
        Expr::Map(node) => node.keys.iter().chain(&node.values).collect(),
    }
}

fn call_operands<'a, 's>(call: &'a Call<'s>) -> Vec<&'a Expr<'s>> {
    [&call.expr].into_iter().chain(call.args.iter().map(argument)).collect()
}

fn argument<'a, 's>(argument: &'a CallArg<'s>) -> &'a Expr<'s> {
    match argument {
        CallArg::Pos(value)
        | CallArg::Kwarg(_, value)
        | CallArg::PosSplat(value)
        | CallArg::KwargSplat(value) => value,
    }
}
