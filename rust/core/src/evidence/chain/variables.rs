//! Finds the steps of one execution that wrote what a statement reads.

use super::execution::{Execution, ROOT, StepId, ids};
use crate::model::Text;
use crate::syntax::{Argument, Field, Invocation, Path, Scope, ScopeId, WriteKind};

const MOST_WRITES: usize = 256;

/// A path, with what its first name stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variable {
    /// The function that it belongs to. Globals go by their names, since modules import them.
    owner: Option<(Text, ScopeId)>,
    pub path: Path,
}

pub struct Writes {
    /// Latest first.
    pub steps: Vec<(StepId, WriteKind)>,
    pub start: Start,
}

/// Where the value came from that the earliest of some writes found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// That write replaced it.
    Replaced,
    /// It is a parameter of the activation that has this step.
    Passed(StepId),
    NotRecorded,
}

impl Execution {
    pub fn function(&self, step: StepId) -> Option<&Scope> {
        Some(&self.activation(step).syntax.scopes[self.statement(step).scope?])
    }

    pub fn variable(&self, step: StepId, path: &Path) -> Variable {
        let activation = self.activation(step);
        let owner = activation
            .syntax
            .owner(&path.name, self.statement(step).scope);
        Variable {
            owner: owner.map(|scope| (activation.file.clone(), scope)),
            path: path.clone(),
        }
    }

    /// The same object, by the name that the outermost caller has for it.
    fn object(&self, mut step: StepId, path: &Path) -> Variable {
        let mut path = path.clone();
        while let Some(passed) = self.passed_path(step, &path.name) {
            path = Path {
                name: passed.name.clone(),
                fields: [&passed.fields[..], &path.fields].concat(),
            };
            step = self.activation(step).caller;
        }
        self.variable(step, &path)
    }

    /// The call in the user's code that began a step's activation. There is none if a library did.
    pub fn invocation(&self, step: StepId) -> Option<&Invocation> {
        let (activation, function) = (self.activation(step), self.function(step)?);
        let name = match function.parent {
            Some(class) if function.name == "__init__" => &activation.syntax.scopes[class].name,
            _ => &function.name,
        };
        let invocations = &self.statement(activation.caller).invocations;
        let by_name = invocations.iter().find(|call| call.function == *name);
        let is_call_of_object = matches!(function.name.as_str(), "forward" | "__call__");
        by_name.or_else(|| call_of_object(invocations, function).filter(|_| is_call_of_object))
    }

    /// Whether a name is the `self` of a step's function.
    pub fn is_self(&self, step: StepId, name: &str) -> bool {
        self.function(step).is_some_and(|function| {
            let in_class = function
                .parent
                .is_some_and(|id| self.activation(step).syntax.scopes[id].is_class);
            in_class
                && function
                    .parameters
                    .first()
                    .is_some_and(|first| first == name)
        })
    }

    pub fn argument(&self, step: StepId, parameter: &str) -> Option<&Argument> {
        let (parameters, arguments) = (
            &self.function(step)?.parameters,
            &self.invocation(step)?.arguments,
        );
        let index = parameters.iter().position(|name| name == parameter)?;
        let index = index.checked_sub(self.is_self(step, &parameters[0]).into())?;
        let by_keyword = arguments
            .iter()
            .find(|argument| argument.keyword.as_deref() == Some(parameter));
        by_keyword.or(arguments
            .get(index)
            .filter(|argument| argument.keyword.is_none()))
    }

    fn passed_path(&self, step: StepId, parameter: &str) -> Option<&Path> {
        if self.is_self(step, parameter) {
            let (call, method) = (self.invocation(step)?, self.function(step)?);
            // In `a.b(x)`, an object `b` that is called is not `a`.
            call.receiver
                .as_ref()
                .filter(|_| call.function == method.name || method.name == "__init__")
        } else {
            self.argument(step, parameter)?.path.as_ref()
        }
    }

    /// The writes that made the value of `path` what it was when `reader` began.
    pub fn writes(&self, reader: StepId, path: &Path) -> Writes {
        let (variable, object) = (self.variable(reader, path), self.object(reader, path));
        let is_parameter = path.fields.is_empty()
            && self
                .function(reader)
                .is_some_and(|function| function.parameters.contains(&path.name));
        let first = if is_parameter {
            self.activation(reader).steps.start
        } else {
            ROOT + 1
        };
        let mut steps = Vec::new();
        // A step writes as it ends, and those that are still running have not.
        for step in ids(first..reader)
            .rev()
            .filter(|&step| self.steps[step].end <= reader)
        {
            let mut kinds = self.statement(step).writes.iter().filter_map(|write| {
                let by_name = || overlap(&variable, &self.variable(step, &write.path), write.kind);
                let changes_object =
                    write.kind != WriteKind::Replaces || !write.path.fields.is_empty();
                by_name().or_else(|| {
                    changes_object
                        .then(|| overlap(&object, &self.object(step, &write.path), write.kind))?
                })
            });
            let Some(kind) = kinds.next().filter(|_| self.completed(step)) else {
                continue;
            };
            steps.push((step, kind));
            if kind == WriteKind::Replaces || steps.len() == MOST_WRITES {
                return Writes {
                    steps,
                    start: Start::Replaced,
                };
            }
        }
        Writes {
            steps,
            start: if is_parameter {
                Start::Passed(reader)
            } else {
                Start::NotRecorded
            },
        }
    }

    fn completed(&self, step: StepId) -> bool {
        self.steps[step].raised.is_none() && !self.steps[step].leaves_with
    }
}

/// An object is called by a name of its own, so the call is known by its arguments: the only one
/// that has as many as the method takes, or else the one that names most of them as the method does.
fn call_of_object<'a>(invocations: &'a [Invocation], method: &Scope) -> Option<&'a Invocation> {
    let parameters = method.parameters.get(1..)?;
    let named_alike = |call: &Invocation| {
        let paths = call.arguments.iter().map(|argument| argument.path.as_ref());
        paths
            .zip(parameters)
            .filter(|(path, name)| path.is_some_and(|path| path.name == **name))
            .count()
    };
    let fitting = invocations
        .iter()
        .filter(|call| call.arguments.len() == parameters.len());
    let mut ranked: Vec<_> = fitting.map(|call| (named_alike(call), call)).collect();
    ranked.sort_by_key(|&(count, _)| count);
    let (count, best) = ranked.pop()?;
    ranked
        .last()
        .is_none_or(|&(next, _)| next < count)
        .then_some(best)
}

/// What a write does to something that is read. Attributes of one name are taken for the same,
/// since the record does not say which objects the names stood for.
fn overlap(read: &Variable, written: &Variable, kind: WriteKind) -> Option<WriteKind> {
    let (ours, theirs): (&[Field], &[Field]) = (&read.path.fields, &written.path.fields);
    if !ours.is_empty() && ours.last() == theirs.last() {
        return Some(kind);
    }
    if read.owner != written.owner || read.path.name != written.path.name {
        None
    } else if ours.starts_with(theirs) {
        Some(kind)
    } else {
        theirs.starts_with(ours).then_some(WriteKind::CallsMethod)
    }
}
