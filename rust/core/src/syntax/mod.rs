//! What the text of a Python file says about its statements: how they nest, and what they read and
//! write. The recorder asks which values to keep, and the analysis follows causes through it.
//! Nothing here runs the code.

mod expressions;
mod flow;
mod statements;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

pub(crate) use flow::{Flow, Strided};
use index_vec::IndexVec;
use regex::Regex;
use rustc_hash::FxHashSet;
pub(crate) use statements::parse_tree;

index_vec::define_index_type! {
    /// A module, a class or a function, within its file.
    pub struct ScopeId = u32;
}

/// Splits a file into lines as Python does.
pub fn source_lines(text: &str) -> impl Iterator<Item = &str> {
    static LINE_END: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("\r\n|\r|\n").expect("the pattern is valid"));
    LINE_END.split(text.trim_start_matches('\u{feff}'))
}

/// One step from an object to another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    /// `.name`
    Attribute(String),
    /// `["name"]`
    Key(String),
}

/// A variable, or a way into one: `self.state["step"]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    /// The variable.
    pub name: String,
    /// The way into it.
    pub fields: Vec<Field>,
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name)?;
        self.fields.iter().try_for_each(|field| match field {
            Field::Attribute(name) => write!(out, ".{name}"),
            Field::Key(key) => write!(out, "[{key:?}]"),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    /// An `if`, `elif`, `match` or `case`.
    Branch,
    Loop,
    With,
    Except,
    /// The source was not recorded.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Jump {
    Break,
    Continue,
    Return,
    Raise,
}

/// A decision within one statement, on which one of its calls depends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InLine {
    /// `a if b else c`, `a and b`, `a or b` or `if a: b`.
    Choice,
    /// A comprehension, or a loop on one line.
    Loop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteKind {
    /// The earlier value is gone.
    Replaces,
    /// `x += 1` or `x[i] = 1`.
    Updates,
    /// `x.f()` as a statement. Its result is dropped, so it is there to change something.
    CallsMethod,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Write {
    pub path: Path,
    pub kind: WriteKind,
}

#[derive(Clone, Debug)]
pub(crate) struct Argument {
    pub keyword: Option<String>,
    /// Set if the argument is nothing but this.
    pub path: Option<Path>,
    pub reads: Vec<Path>,
    pub flow: Flow,
    /// It is written as `True`.
    pub is_true: bool,
    pub is_zero: bool,
    /// The variable of a `**variable`.
    pub unpacked: Option<Path>,
}

#[derive(Clone, Debug)]
pub(crate) struct Invocation {
    /// The last name before the bracket.
    pub function: String,
    pub receiver: Option<Path>,
    pub arguments: Vec<Argument>,
    /// The comprehension that makes it for each of its items.
    pub repeated_by: Option<Box<Flow>>,
}

/// A simple statement, or the header of a compound one. Statements that share a line are one.
#[derive(Clone, Debug, Default)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub(crate) struct Statement {
    pub kind: Kind,
    pub line: u32,
    /// The last line of the header.
    pub last_line: u32,
    /// The last line of the block under the header.
    pub body_end: u32,
    /// The last line of all, with any `else`.
    pub end: u32,
    pub scope: Option<ScopeId>,
    /// The first lines of the loops around it, outermost first. A loop is around its own header.
    pub loops: Vec<u32>,
    /// The line of the innermost condition under which it runs.
    pub guard: Option<u32>,
    pub in_finally: bool,
    pub jump: Option<Jump>,
    pub is_try: bool,
    /// Its `guard` is the line of its `match`.
    pub is_case: bool,
    /// Of what it assigns, returns, tests or loops over.
    pub flow: Flow,
    /// It has a `return` or a `yield`.
    pub returns: bool,
    pub in_line: Option<InLine>,
    /// It has a conditional expression, or assigns under an `if` on the same line.
    pub chooses: bool,
    /// What it reads, but for the objects that it calls.
    pub reads: Vec<Path>,
    /// The objects that it calls, or calls a method of.
    pub receivers: Vec<Path>,
    /// What its conditions and comparisons read.
    pub tested: Vec<Path>,
    /// The operands of its arithmetic.
    pub operands: Vec<Path>,
    pub writes: Vec<Write>,
    /// What the indices read, at which it changes a container.
    pub keys: Vec<Path>,
    pub invocations: Vec<Invocation>,
}

impl Statement {
    /// Whether it calls a function of one of these names.
    pub fn calls(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.invocations
            .iter()
            .any(|call| is_wanted(&call.function))
    }

    /// Whether it calls a method that is known to change its object: one of Python's containers',
    /// one of torch's, or a setter.
    pub fn calls_mutator(&self) -> bool {
        const MUTATORS: &str = "add append appendleft clear discard extend insert pop popleft popitem put \
            remove reverse setdefault sort update backward eval train step zero_grad load_state_dict reset seed \
            manual_seed freeze unfreeze";
        self.calls(|name| {
            MUTATORS.split_whitespace().any(|known| known == name)
                || (name.ends_with('_') && !name.ends_with("__"))
                || ["set_", "add_", "register_", "load_", "update_"]
                    .iter()
                    .any(|start| name.starts_with(start))
        })
    }

    /// The collective that it starts without waiting for it. `is_recorded` says that one did so
    /// here, whatever expression gave the flag.
    pub fn asynchronous_call(&self, is_recorded: bool) -> Option<&Invocation> {
        let is_flag = |argument: &Argument| {
            (argument.is_true || is_recorded) && argument.keyword.as_deref() == Some("async_op")
        };
        self.invocations
            .iter()
            .find(|call| call.arguments.iter().any(is_flag))
    }

    pub fn header(&self) -> RangeInclusive<u32> {
        self.line..=self.last_line
    }

    pub fn body_holds(&self, line: u32) -> bool {
        self.last_line < line && line <= self.body_end
    }

    pub fn holds(&self, line: u32) -> bool {
        (self.line..=self.end).contains(&line)
    }
}

/// A function, or the body of a class.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scope {
    pub name: String,
    pub parent: Option<ScopeId>,
    pub is_class: bool,
    pub parameters: Vec<String>,
    /// Those of them that have a default.
    pub optional: Vec<String>,
    /// The variables that belong to it, its parameters too.
    pub locals: FxHashSet<String>,
}

/// A statement at which the recorder keeps values.
pub struct Test {
    /// Its lines.
    pub lines: RangeInclusive<u32>,
    /// What it reads, each with whether that starts at a variable of a function.
    pub paths: Vec<(Path, bool)>,
}

/// One file.
#[derive(Debug, Default)]
pub struct Syntax {
    /// In order of their lines.
    statements: Vec<Statement>,
    pub(crate) scopes: IndexVec<ScopeId, Scope>,
    /// The short strings that are written in it.
    pub strings: Vec<String>,
}

impl Syntax {
    /// Parts that are no valid Python are left out.
    pub fn parse(text: &str) -> Self {
        statements::parse(&source_lines(text).collect::<Vec<_>>().join("\n"))
    }

    /// For a file whose source is not known, from the moves between its lines. Each move backwards
    /// is taken for a loop.
    pub(crate) fn from_moves(moves: &[(u32, u32)]) -> Self {
        let mut loops = std::collections::BTreeMap::new();
        for &(from, to) in moves.iter().filter(|&&(from, to)| 0 < to && to < from) {
            let end = loops.entry(to).or_insert(from);
            *end = from.max(*end);
        }
        let lines = crate::model::sorted(moves.iter().flat_map(|&(from, to)| [from, to]));
        let statement = |line: u32| {
            let around = loops.range(..=line).filter(|&(_, &end)| line <= end);
            let end = loops.get(&line).copied();
            Statement {
                kind: end.map_or(Kind::Unknown, |_| Kind::Loop),
                line,
                last_line: line,
                body_end: end.unwrap_or(line),
                end: end.unwrap_or(line),
                loops: around.map(|(&first, _)| first).collect(),
                ..Statement::default()
            }
        };
        Self {
            statements: lines.into_iter().map(statement).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn statement(&self, line: u32) -> Option<&Statement> {
        self.statements.get(self.index_of(line))
    }

    /// It is past the last statement for a line that has none.
    pub(crate) fn index_of(&self, line: u32) -> usize {
        let after = self.statements.partition_point(|known| known.line <= line);
        let index = after.checked_sub(1);
        index
            .filter(|&index| line <= self.statements[index].last_line)
            .unwrap_or(self.statements.len())
    }

    pub(crate) fn statement_at(&self, index: usize) -> Option<&Statement> {
        self.statements.get(index)
    }

    /// Those that begin on some lines.
    pub(crate) fn statements_in(&self, lines: RangeInclusive<u32>) -> &[Statement] {
        let first = self
            .statements
            .partition_point(|known| known.line < *lines.start());
        &self.statements[first
            ..self
                .statements
                .partition_point(|known| known.line <= *lines.end())
                .max(first)]
    }

    /// The function that a variable belongs to, as seen from `scope`. It is `None` for a global.
    pub(crate) fn owner(&self, name: &str, scope: Option<ScopeId>) -> Option<ScopeId> {
        std::iter::successors(scope, |&id| self.scopes[id].parent)
            .find(|&id| !self.scopes[id].is_class && self.scopes[id].locals.contains(name))
    }

    /// The statements that decide something, and what to read at each.
    pub fn tests(&self) -> impl Iterator<Item = Test> {
        const MOST_VALUES: usize = 8;
        self.statements.iter().filter_map(|statement| {
            let scope = statement.scope.map(|id| &self.scopes[id]);
            if scope.is_some_and(|scope| scope.is_class) {
                return None;
            }
            let is_local = |path: &Path| self.owner(&path.name, statement.scope).is_some();
            let paths = statement.tested.iter().take(MOST_VALUES);
            (!statement.tested.is_empty()).then(|| Test {
                lines: statement.header(),
                paths: paths.map(|path| (path.clone(), is_local(path))).collect(),
            })
        })
    }
}
