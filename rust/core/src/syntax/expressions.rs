//! Collects what one statement reads, writes and calls.

use tree_sitter::Node;

use super::{Argument, Field, InLine, Invocation, Path, Statement, Write, WriteKind};

// A statement with more is data, and the work on it would grow with its square.
const MOST_PATHS: usize = 64;
const MOST_INVOCATIONS: usize = 16;
const MOST_FIELDS: usize = 8;
const MOST_LEVELS_OUTWARD: usize = 8;
const LONGEST_STRING: usize = 40;

/// The parts of a node, without comments.
pub fn children(node: Node) -> Vec<Node> {
    let mut cursor = node.walk();
    let named = node.named_children(&mut cursor);
    named.filter(|child| !child.is_extra()).collect()
}

pub struct Expressions<'a> {
    pub text: &'a str,
    pub statement: &'a mut Statement,
    pub strings: &'a mut Vec<String>,
}

/// The part that an expression plays in its statement.
#[derive(Clone, Copy)]
struct Role {
    is_tested: bool,
    /// The decision within the statement on which it depends.
    under: Option<InLine>,
}

impl Write {
    /// Whether it gives a plain name a value, which makes that name a local one.
    pub(super) fn is_to_variable(&self) -> bool {
        self.kind == WriteKind::Replaces && self.path.fields.is_empty()
    }
}

/// The innermost comprehension whose items a node is part of.
fn comprehension_around(node: Node) -> Option<Node> {
    let mut outward = std::iter::successors(Some(node), Node::parent).take(MOST_LEVELS_OUTWARD);
    outward.find_map(|own| {
        let around = own
            .parent()
            .filter(|around| around.child_by_field_name("body") == Some(own))?;
        (around.kind().ends_with("_comprehension") || around.kind() == "generator_expression")
            .then_some(around)
    })
}

fn add_once(paths: &mut Vec<Path>, path: &Path) {
    if paths.len() < MOST_PATHS && !paths.contains(path) {
        paths.push(path.clone());
    }
}

impl Expressions<'_> {
    pub(super) fn text(&self, node: Node) -> String {
        self.text[node.byte_range()].to_owned()
    }

    pub(super) fn path(&self, mut node: Node) -> Option<Path> {
        let mut fields = Vec::new();
        while node.kind() != "identifier" {
            let (field, inner) = match node.kind() {
                _ if fields.len() == MOST_FIELDS => return None,
                "attribute" => (
                    Field::Attribute(self.text(node.child_by_field_name("attribute")?)),
                    "object",
                ),
                "subscript" => (
                    Field::Key(self.literal(node.child_by_field_name("subscript")?)?),
                    "value",
                ),
                _ => return None,
            };
            fields.insert(0, field);
            node = node.child_by_field_name(inner)?;
        }
        Some(Path {
            name: self.text(node),
            fields,
        })
    }

    fn literal(&self, node: Node) -> Option<String> {
        match children(node)[..] {
            [_, content, _] if content.kind() == "string_content" => {
                Some(self.text(content)).filter(|text| text.len() <= LONGEST_STRING)
            }
            _ => None,
        }
    }

    pub fn assign_to(&mut self, target: Node) {
        self.write(target, WriteKind::Replaces);
    }

    fn write(&mut self, target: Node, kind: WriteKind) {
        let mut pending = vec![(target, kind)];
        while let Some((node, kind)) = pending.pop() {
            if let Some(path) = self.path(node) {
                self.statement.writes.push(Write { path, kind });
            } else if matches!(node.kind(), "subscript" | "attribute") {
                if let Some(index) = node.child_by_field_name("subscript") {
                    let read = self.flow_of_part(index).values;
                    self.statement.keys.extend(read);
                }
                pending.extend(
                    node.named_child(0)
                        .map(|object| (object, WriteKind::Updates)),
                );
            } else if node.kind() == "call" {
                // `table.setdefault(key, [])[0] = 1` changes `table`.
                let object = node
                    .named_child(0)
                    .and_then(|function| function.child_by_field_name("object"));
                pending.extend(
                    object
                        .filter(|_| kind == WriteKind::Updates)
                        .map(|object| (object, kind)),
                );
            } else if kind != WriteKind::CallsMethod {
                pending.extend(children(node).into_iter().map(|part| (part, kind)));
            }
        }
    }

    pub fn scan(&mut self, root: Node, is_tested: bool) {
        let mut pending = vec![(
            root,
            Role {
                is_tested,
                under: None,
            },
        )];
        let mut comprehension_variables = Vec::new();
        while let Some((node, role)) = pending.pop() {
            if let Some(path) = self.path(node) {
                add_once(&mut self.statement.reads, &path);
                if role.is_tested {
                    add_once(&mut self.statement.tested, &path);
                }
                continue;
            }
            if let Some(left) = node
                .child_by_field_name("left")
                .filter(|_| node.kind() == "for_in_clause")
            {
                let names = children(left).into_iter().chain([left]);
                comprehension_variables.extend(names.map(|name| self.text(name)));
            }
            pending.extend(self.parts(node, role).into_iter().rev());
        }
        let Statement {
            reads,
            receivers,
            tested,
            ..
        } = self.statement;
        for paths in [reads, receivers, tested] {
            paths.retain(|path| !comprehension_variables.contains(&path.name));
        }
    }

    /// Notes what a node itself does, and gives those of its parts that are read.
    fn parts<'t>(&mut self, node: Node<'t>, role: Role) -> Vec<(Node<'t>, Role)> {
        let field = |name| node.child_by_field_name(name);
        let only = |name, role| Vec::from_iter(field(name).map(|part| (part, role)));
        let all = |role| {
            children(node)
                .into_iter()
                .map(|part| (part, role))
                .collect()
        };
        let tested = Role {
            is_tested: true,
            ..role
        };
        let under = |decision, role: Role| Role {
            under: role.under.or(Some(decision)),
            ..role
        };
        let in_turn = |roles: &[Role]| children(node).into_iter().zip(roles.to_vec()).collect();
        self.statement.chooses |= node.kind() == "conditional_expression";
        if matches!(node.kind(), "binary_operator" | "augmented_assignment") {
            for part in children(node) {
                if let Some(path) = self.path(part) {
                    add_once(&mut self.statement.operands, &path);
                }
            }
        }
        match node.kind() {
            "assignment" | "augmented_assignment" => {
                let kind = if node.kind() == "assignment" {
                    WriteKind::Replaces
                } else {
                    WriteKind::Updates
                };
                if let (Some(left), Some(_)) = (field("left"), field("right")) {
                    self.write(left, kind);
                }
                only("right", role)
            }
            "named_expression" => {
                if let Some(name) = field("name") {
                    self.assign_to(name);
                }
                only("value", role)
            }
            "delete_statement" => {
                self.write(node, WriteKind::Updates);
                Vec::new()
            }
            "as_pattern_target" => {
                self.assign_to(node);
                Vec::new()
            }
            "call" => self.call(node, role),
            "attribute" => only("object", role),
            "keyword_argument" => only("value", role),
            "lambda" => only("body", role),
            "comparison_operator" | "not_operator" | "if_clause" => all(tested),
            "for_in_clause" => only("right", tested),
            "boolean_operator" => in_turn(&[tested, under(InLine::Choice, role)]),
            "conditional_expression" => in_turn(&[
                under(InLine::Choice, role),
                tested,
                under(InLine::Choice, role),
            ]),
            "list_comprehension"
            | "set_comprehension"
            | "dictionary_comprehension"
            | "generator_expression" => all(under(InLine::Loop, role)),
            kind => {
                self.statement.returns |= kind == "yield";
                if role.is_tested || self.statement.writes.len() == 1 {
                    self.strings.extend(self.literal(node));
                }
                all(role)
            }
        }
    }

    fn call<'t>(&mut self, node: Node<'t>, role: Role) -> Vec<(Node<'t>, Role)> {
        let (Some(function), Some(arguments)) = (
            node.child_by_field_name("function"),
            node.child_by_field_name("arguments"),
        ) else {
            return Vec::new();
        };
        let method = function.child_by_field_name("attribute");
        let object = function.child_by_field_name("object").unwrap_or(function);
        let receiver = self.path(object);
        self.statement.in_line = self.statement.in_line.or(role.under);
        if let Some(path) = &receiver {
            add_once(&mut self.statement.receivers, path);
            if role.is_tested && method.is_some() {
                add_once(&mut self.statement.tested, path);
            }
        }
        if method.is_some() && self.statement.invocations.is_empty() && Self::is_statement(node) {
            self.write(object, WriteKind::CallsMethod);
        }
        if self.statement.invocations.len() < MOST_INVOCATIONS {
            let invocation = Invocation {
                function: self.text(method.unwrap_or(function)),
                receiver: receiver.clone().filter(|_| method.is_some()),
                arguments: children(arguments)
                    .into_iter()
                    .map(|argument| self.argument(argument))
                    .collect(),
                repeated_by: role
                    .under
                    .and_then(|_| comprehension_around(node))
                    .map(|own| self.flow_of_part(own).into()),
            };
            self.statement.invocations.push(invocation);
        }
        let unnamed = receiver.is_none().then_some(object);
        unnamed
            .into_iter()
            .chain([arguments])
            .map(|part| (part, role))
            .collect()
    }

    fn is_statement(node: Node) -> bool {
        node.parent()
            .is_some_and(|parent| parent.kind() == "expression_statement")
    }

    fn argument(&self, node: Node) -> Argument {
        let keyword = node
            .child_by_field_name("name")
            .filter(|_| node.kind() == "keyword_argument");
        let value = keyword
            .and(node.child_by_field_name("value"))
            .unwrap_or(node);
        let (mut reads, mut pending) = (Vec::new(), vec![value]);
        while let Some(node) = pending.pop() {
            match self.path(node) {
                Some(path) => add_once(&mut reads, &path),
                None => pending.extend(children(node)),
            }
        }
        Argument {
            keyword: keyword.map(|name| self.text(name)),
            path: self.path(value),
            reads,
            flow: self.flow_of_part(value),
            is_true: value.kind() == "true",
            is_zero: self.text(value) == "0",
            unpacked: Some(node)
                .filter(|own| own.kind() == "dictionary_splat")
                .and_then(|own| self.path(own.named_child(0)?)),
        }
    }
}
