//! Walks a file's blocks, and notes where each statement stands.

use rustc_hash::FxHashSet;
use tree_sitter::{Node, Parser, Tree};

use super::expressions::{Expressions, children};
use super::{Flow, InLine, Jump, Kind, Path, Scope, ScopeId, Statement, Syntax};

/// Python refuses code that nests deeper.
const MOST_DEPTH: usize = 100;

/// What surrounds a statement.
#[derive(Clone, Default)]
struct Around {
    scope: Option<ScopeId>,
    loops: Vec<u32>,
    guard: Option<u32>,
    in_finally: bool,
    /// What the `match` around it reads.
    subject: Vec<Path>,
    depth: usize,
}

struct Walk<'a> {
    text: &'a str,
    syntax: Syntax,
    imported: FxHashSet<String>,
    /// The names in `global` and `nonlocal` statements.
    borrowed: Vec<(ScopeId, String)>,
}

pub fn parse_tree(text: &str) -> Option<Tree> {
    let mut parser = Parser::new();
    parser
        .set_language(&tree_sitter_python::LANGUAGE.into())
        .expect("Cargo.lock pairs the grammar with its parser");
    parser.parse(text, None)
}

pub fn parse(text: &str) -> Syntax {
    let mut walk = Walk {
        text,
        syntax: Syntax::default(),
        imported: FxHashSet::default(),
        borrowed: Vec::new(),
    };
    if let Some(tree) = parse_tree(text) {
        walk.block(tree.root_node(), &Around::default());
    }
    walk.finish()
}

fn first_line(node: Node) -> u32 {
    node.start_position().row as u32 + 1
}

fn last_line(node: Node) -> u32 {
    node.end_position().row as u32 + 1
}

fn is_clause(node: Node) -> bool {
    let clauses = ["elif", "else", "except", "except_group", "finally"];
    let name = node.kind().strip_suffix("_clause");
    name.is_some_and(|name| clauses.contains(&name))
}

impl Walk<'_> {
    fn finish(mut self) -> Syntax {
        for (scope, name) in &self.borrowed {
            self.syntax.scopes[*scope].locals.remove(name);
        }
        // `torch.save(x)` neither reads nor changes a variable called `torch`.
        let is_module = |path: &Path| self.imported.contains(&path.name);
        for statement in &mut self.syntax.statements {
            let modules: Vec<Path> = statement
                .receivers
                .extract_if(.., |path| is_module(path))
                .collect();
            statement.tested.retain(|path| !modules.contains(path));
            statement
                .writes
                .retain(|write| !modules.contains(&write.path));
        }
        self.syntax
            .statements
            .sort_by_key(|statement| statement.line);
        self.syntax
    }

    fn block(&mut self, block: Node, around: &Around) {
        if around.depth < MOST_DEPTH {
            for node in children(block) {
                self.statement(
                    node,
                    &Around {
                        depth: around.depth + 1,
                        ..around.clone()
                    },
                );
            }
        }
    }

    fn statement(&mut self, node: Node, around: &Around) {
        match node.kind() {
            "decorated_definition" => self.block(node, around),
            "function_definition" | "class_definition" => self.definition(node, around),
            _ => match children(node)
                .into_iter()
                .find(|child| child.kind() == "block")
            {
                Some(body) => self.compound(node, body, last_line(node), around),
                None => self.simple(node, around),
            },
        }
    }

    fn begin(node: Node, around: &Around) -> Statement {
        Statement {
            line: first_line(node),
            last_line: last_line(node),
            body_end: last_line(node),
            end: last_line(node),
            scope: around.scope,
            loops: around.loops.clone(),
            guard: around.guard,
            in_finally: around.in_finally,
            ..Statement::default()
        }
    }

    fn expressions<'s>(&'s mut self, statement: &'s mut Statement) -> Expressions<'s> {
        Expressions {
            text: self.text,
            statement,
            strings: &mut self.syntax.strings,
        }
    }

    fn simple(&mut self, node: Node, around: &Around) {
        let mut statement = Self::begin(node, around);
        let name = |node: Node| self.text[node.byte_range()].to_owned();
        match node.kind() {
            "import_statement" | "import_from_statement" => {
                let bound = |node: Node| {
                    let alias = node.child_by_field_name("alias").or(node.named_child(0));
                    name(alias.unwrap_or(node))
                };
                self.imported.extend(
                    node.children_by_field_name("name", &mut node.walk())
                        .map(bound),
                );
            }
            "global_statement" | "nonlocal_statement" => {
                let names = children(node)
                    .into_iter()
                    .filter_map(|node| Some((around.scope?, name(node))));
                self.borrowed.extend(names);
            }
            kind => {
                let keyword = kind.trim_end_matches("_statement");
                statement.jump = match keyword {
                    "break" => Some(Jump::Break),
                    "continue" => Some(Jump::Continue),
                    "return" => Some(Jump::Return),
                    "raise" => Some(Jump::Raise),
                    _ => None,
                };
                let inward = std::iter::successors(node.named_child(0), |own| match own.kind() {
                    "assignment" | "augmented_assignment" => own.child_by_field_name("right"),
                    "yield" => own.named_child(0),
                    _ => None,
                });
                if let Some(value) = inward.last() {
                    statement.flow = self.expressions(&mut Statement::default()).flow(value);
                }
                statement.returns = keyword == "return";
                self.expressions(&mut statement)
                    .scan(node, keyword == "assert");
            }
        }
        self.add(statement);
    }

    /// `end` is the last line of the whole statement, of which `node` may be a later clause.
    fn compound(&mut self, node: Node, body: Node, end: u32, around: &Around) {
        let (line, mut inner) = (first_line(node), around.clone());
        let (clauses, mut header): (Vec<Node>, Vec<Node>) = children(node)
            .into_iter()
            .partition(|&child| is_clause(child));
        header.retain(|child| child.kind() != "block");
        let kind = match node.kind() {
            "if_statement" | "elif_clause" | "match_statement" | "case_clause" => Kind::Branch,
            "for_statement" | "while_statement" => Kind::Loop,
            "with_statement" => Kind::With,
            "except_clause" | "except_group_clause" => Kind::Except,
            _ => Kind::Plain,
        };
        inner.in_finally |= node.kind() == "finally_clause";
        inner.loops.extend((kind == Kind::Loop).then_some(line));
        let mut statement = Statement {
            kind,
            last_line: Self::colon_line(node),
            body_end: last_line(body),
            end,
            ..Self::begin(node, &inner)
        };
        statement.is_try = node.kind() == "try_statement";
        statement.is_case = node.kind() == "case_clause";
        let mut fields = ["condition", "right", "subject"].into_iter();
        if let Some(tested) = fields.find_map(|name| node.child_by_field_name(name)) {
            statement.flow = self.expressions(&mut Statement::default()).flow(tested);
        }
        for part in header {
            if node.kind() == "for_statement" && node.child_by_field_name("left") == Some(part) {
                self.expressions(&mut statement).assign_to(part);
            } else {
                self.expressions(&mut statement)
                    .scan(part, matches!(kind, Kind::Branch | Kind::Loop));
            }
        }
        if statement.is_case {
            statement.tested.extend(around.subject.iter().cloned());
        }
        if kind == Kind::Branch {
            (inner.guard, inner.subject) = (Some(line), statement.tested.clone());
        }
        self.add(statement);
        self.block(body, &inner);
        let mut after = Around {
            guard: inner.guard,
            ..around.clone()
        };
        for clause in clauses {
            if let Some(body) = children(clause)
                .into_iter()
                .find(|child| child.kind() == "block")
            {
                self.compound(clause, body, end, &after);
            }
            if clause.kind() == "elif_clause" {
                after.guard = Some(first_line(clause));
            }
        }
    }

    fn colon_line(node: Node) -> u32 {
        let colon = node
            .children(&mut node.walk())
            .find(|child| child.kind() == ":");
        first_line(colon.unwrap_or(node))
    }

    fn definition(&mut self, node: Node, around: &Around) {
        let text = |node: Node| self.text[node.byte_range()].to_owned();
        let first_name = |parameter: Node| {
            let mut inward = std::iter::successors(Some(parameter), |node| node.named_child(0));
            inward.find(|node| node.kind() == "identifier").map(text)
        };
        let listed = node
            .child_by_field_name("parameters")
            .map(children)
            .unwrap_or_default();
        let parameters: Vec<String> = listed.iter().copied().filter_map(first_name).collect();
        let optional = listed
            .into_iter()
            .filter(|own| own.kind().ends_with("default_parameter"));
        let scope = self.syntax.scopes.push(Scope {
            name: node
                .child_by_field_name("name")
                .map(text)
                .unwrap_or_default(),
            parent: around.scope,
            is_class: node.kind() == "class_definition",
            locals: parameters.iter().cloned().collect(),
            parameters,
            optional: optional.filter_map(first_name).collect(),
        });
        let Some(body) = node.child_by_field_name("body") else {
            return;
        };
        // A function on one line is of more interest when it is called than when it is defined.
        let last_line = Self::colon_line(node);
        if children(body)
            .first()
            .is_none_or(|&first| first_line(first) > last_line)
        {
            self.add(Statement {
                last_line,
                ..Self::begin(node, around)
            });
        }
        self.block(
            body,
            &Around {
                scope: Some(scope),
                depth: around.depth,
                ..Around::default()
            },
        );
    }

    fn add(&mut self, statement: Statement) {
        if let Some(scope) = statement.scope.map(|id| &mut self.syntax.scopes[id]) {
            let assigned = statement
                .writes
                .iter()
                .filter(|write| write.is_to_variable());
            scope
                .locals
                .extend(assigned.map(|write| write.path.name.clone()));
        }
        match self.syntax.statements.last_mut() {
            Some(last) if last.last_line >= statement.line => last.absorb(statement),
            _ => self.syntax.statements.push(statement),
        }
    }
}

impl Statement {
    /// Takes in a statement that shares a line with this one, since a tracer cannot tell them
    /// apart.
    fn absorb(&mut self, other: Statement) {
        let of_header = match self.kind {
            _ if other.invocations.is_empty() => None,
            Kind::Branch => Some(InLine::Choice),
            Kind::Loop => Some(InLine::Loop),
            _ => None,
        };
        self.in_line = of_header.or(self.in_line).or(other.in_line);
        self.last_line = self.last_line.max(other.last_line);
        self.chooses |= other.chooses || (self.kind == Kind::Branch && !other.writes.is_empty());
        self.jump = self.jump.or(other.jump);
        if self.kind == Kind::Plain {
            // Which value goes to which variable is lost.
            self.flow = Flow::default();
        }
        self.returns |= other.returns;
        self.reads.extend(other.reads);
        self.receivers.extend(other.receivers);
        self.tested.extend(other.tested);
        self.writes.extend(other.writes);
        self.keys.extend(other.keys);
        self.invocations.extend(other.invocations);
    }
}
