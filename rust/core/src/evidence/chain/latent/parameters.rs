//! Finds a module that reaches the loss only through one way of a branch.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use super::Rank;
use super::origins::{Origins, entry_for, part_for};
use super::stakes::{ways, within};
use crate::evidence::chain::execution::StepId;
use crate::evidence::chain::variables::Start;
use crate::model::{Line, MarkKind};
use crate::syntax::{Field, Flow, Jump, Path, Statement, WriteKind};

const MOST_VARIABLES: usize = 256;
/// Stands for all modules, where a value is made from a model's `parameters()`.
const ALL: &str = "parameters";

struct Search<'a, 'o> {
    rank: Rank<'a>,
    origins: &'o mut Origins<'a>,
    /// The parts of the names of the parameters.
    names: &'o FxHashSet<&'a str>,
    /// Whether a line is taken not to have run.
    is_left_out: &'o dyn Fn(&Line) -> bool,
    followed: FxHashSet<(StepId, Path)>,
    modules: BTreeSet<String>,
}

impl Search<'_, '_> {
    fn flow(&mut self, step: StepId, flow: &Flow) {
        let of_callees = flow
            .callees
            .iter()
            .flat_map(|callee| callee.split('.').skip(1));
        self.modules.extend(
            of_callees
                .filter(|name| self.names.contains(name) || name.ends_with(ALL))
                .map(|name| name.trim_start_matches("named_").into()),
        );
        match self.origins.returned_by(step, flow) {
            Some(first) => self.result(first, |flow| Some(flow)),
            None => self.operands(step, flow),
        }
    }

    /// What is given to a function of the user's counts only if that function uses it.
    fn operands(&mut self, step: StepId, flow: &Flow) {
        let execution = self.rank.execution;
        let called = self.origins.called_by(step, flow);
        let calls: Vec<_> = called
            .iter()
            .filter_map(|&first| execution.invocation(first))
            .collect();
        let given: Vec<_> = calls
            .iter()
            .flat_map(|call| &call.arguments)
            .map(|own| &own.flow)
            .collect();
        let is_inner = |first: StepId| {
            let name = execution
                .invocation(first)
                .map(|call| call.function.as_str());
            given
                .iter()
                .flat_map(|own| &own.callees)
                .any(|callee| callee.rsplit('.').next() == name)
        };
        for &first in called.iter().filter(|&&first| !is_inner(first)) {
            self.result(first, |flow| Some(flow));
        }
        for path in &flow.values {
            let times = |flow: &Flow| flow.values.iter().filter(|own| *own == path).count();
            if times(flow) > given.iter().map(|own| times(own)).sum::<usize>() {
                self.path(step, path);
            }
        }
    }

    /// Follows one entry of a dictionary that a function of the user's returned, if it is one.
    fn entry(&mut self, reader: StepId, path: &Path) -> Option<()> {
        let execution = self.rank.execution;
        let [Field::Key(_)] = &path.fields[..] else {
            return None;
        };
        let (mut step, mut whole) = (
            reader,
            Path {
                name: path.name.clone(),
                fields: Vec::new(),
            },
        );
        let first = loop {
            let writes = execution.writes(step, &whole);
            let flow;
            (step, flow) = match (writes.start, &writes.steps[..]) {
                (Start::Replaced, &[(write, _)]) => (write, &execution.statement(write).flow),
                (Start::Passed(own), []) => (
                    execution.activation(own).caller,
                    &execution.argument(own, &whole.name)?.flow,
                ),
                _ => return None,
            };
            match (self.origins.returned_by(step, flow), &flow.values[..]) {
                (Some(first), _) => break first,
                (None, [only]) if flow.callees.is_empty() => whole = only.clone(),
                _ => return None,
            }
        };
        self.result(first, |flow| entry_for(flow, path));
        Some(())
    }

    fn result(&mut self, first: StepId, part: impl Fn(&Flow) -> Option<&Flow>) {
        let execution = self.rank.execution;
        if let Some(last) = execution
            .onward(first)
            .filter(|&own| execution.statement(own).returns)
            .last()
        {
            let flow = &execution.statement(last).flow;
            self.flow(last, part(flow).unwrap_or(flow));
        }
    }

    fn path(&mut self, reader: StepId, path: &Path) {
        let execution = self.rank.execution;
        let attributes = path
            .fields
            .iter()
            .map(|(Field::Attribute(name) | Field::Key(name))| name);
        self.modules.extend(
            attributes
                .filter(|name| path.name == "self" && self.names.contains(name.as_str()))
                .take(1)
                .cloned(),
        );
        if path.name == "self" || !self.followed.insert((reader, path.clone())) {
            return;
        }
        if self.followed.len() > MOST_VARIABLES || !self.origins.may_scan(reader) {
            self.modules.insert(ALL.into());
            return;
        }
        if self.entry(reader, path).is_some() {
            return;
        }
        let writes = execution.writes(reader, path);
        for &(step, kind) in &writes.steps {
            let statement = execution.statement(step);
            if (self.is_left_out)(&execution.place(step)) {
                (kind == WriteKind::Replaces).then(|| self.path(step, path));
            } else if let Some(first) = self.origins.returned_by(step, &statement.flow) {
                self.result(first, |flow| part_for(flow, statement, path));
            } else {
                self.flow(
                    step,
                    part_for(&statement.flow, statement, path).unwrap_or(&statement.flow),
                );
            }
        }
        if let Start::Passed(step) = writes.start {
            let caller = execution.activation(step).caller;
            match execution.argument(step, &path.name) {
                Some(argument) => self.flow(caller, &argument.flow),
                None => execution
                    .statement(caller)
                    .reads
                    .iter()
                    .for_each(|own| self.path(caller, own)),
            }
        }
    }
}

/// The step that begins the first backward pass after a step, and the parts of the names of the
/// parameters in it. There is none if the job allows for unused parameters.
fn next_backward(rank: Rank<'_>, step: StepId) -> Option<(StepId, FxHashSet<&str>)> {
    let (execution, log) = (rank.execution, rank.job.log(rank.trace)?);
    let marks = log
        .marks
        .iter_enumerated()
        .filter(|_| !log.setup.find_unused_parameters);
    let mut later = marks.filter(|&(id, _)| execution.steps[execution.marked[id]].end > step);
    later.find_map(|(id, mark)| match mark.kind {
        MarkKind::Backward(graph) => {
            let names = log.graphs[graph]
                .parameters
                .iter()
                .flat_map(|name| name.split('.'));
            Some((execution.marked[id], names.collect()))
        }
        _ => None,
    })
}

/// A list of modules from which each turn of a loop calls the one that its target picks, and the step
/// that begins the backward pass.
pub fn picked_in_turn(rank: Rank, header: StepId) -> Option<(String, StepId)> {
    let (statement, syntax) = (
        rank.execution.statement(header),
        &rank.execution.activation(header).syntax,
    );
    let body = within(syntax, statement, ways(statement)[0].clone());
    let (list, _) = body
        .flat_map(|own| &own.flow.lookups)
        .find(|(list, index)| {
            rank.execution.is_self(header, &list.name)
                && statement.writes.iter().any(|write| write.path == *index)
        })?;
    // A module that is also used elsewhere may be kept in the loss there.
    let is_use = |own: &&Statement| {
        own.scope == statement.scope && own.flow.values.contains(list) && !statement.holds(own.line)
    };
    let (Some(Field::Attribute(name)), None) = (
        list.fields.last(),
        syntax.statements_in(1..=u32::MAX).iter().find(is_use),
    ) else {
        return None;
    };
    let (backward, names) = next_backward(rank, header)?;
    names
        .contains(name.as_str())
        .then(|| (format!("each of `{name}`"), backward))
}

/// The same for a function whose result is the whole loss, and which one way leaves with a new tensor.
pub fn detached(rank: Rank, branch: StepId, origins: &Origins) -> Option<(String, StepId)> {
    let execution = rank.execution;
    let (statement, activation) = (execution.statement(branch), execution.activation(branch));
    let is_leaf = |own: &&Statement| {
        let mut arguments = own.invocations.iter().flat_map(|call| &call.arguments);
        own.jump == Some(Jump::Return)
            && own.guard == Some(statement.line)
            && own.flow.values.iter().all(|path| path.name == "torch")
            && arguments.any(|own| own.is_true && own.keyword.as_deref() == Some("requires_grad"))
    };
    within(
        &activation.syntax,
        statement,
        statement.line..=statement.end,
    )
    .find(is_leaf)?;
    let (backward, _) = next_backward(rank, branch)?;
    let loss = execution.statement(backward).flow.values.first()?;
    let [(made, _)] = execution.writes(backward, loss).steps[..] else {
        return None;
    };
    let flow = &execution.statement(made).flow;
    let is_whole = flow.is_call && origins.returned_by(made, flow) == Some(activation.steps.start);
    is_whole.then(|| ("the model".into(), backward))
}

/// The module, and the step that begins the backward pass. `skipped` are the lines that the branch's
/// first way would jump past.
pub fn left_out<'a>(
    rank: Rank<'a>,
    branch: StepId,
    skipped: Option<RangeInclusive<u32>>,
    origins: &mut Origins<'a>,
) -> Option<(String, StepId)> {
    let (execution, (backward, names)) = (rank.execution, next_backward(rank, branch)?);
    let (statement, activation) = (execution.statement(branch), execution.activation(branch));
    let [body, rest] = ways(statement);
    let went_in = execution
        .after(branch)
        .is_some_and(|next| body.contains(&execution.steps[next].line));
    let (taken, other) = if went_in {
        (body, rest)
    } else {
        (skipped.unwrap_or(rest), body)
    };
    let at = execution.place(backward);
    let holds_backward = at.file == activation.file && taken.contains(&at.line);
    if holds_backward {
        // The other way must only start backward from other values that are already there.
        let mut callees =
            within(&activation.syntax, statement, other.clone()).flat_map(|own| &own.flow.callees);
        callees
            .all(|callee| callee.ends_with("backward"))
            .then_some(())?;
    } else {
        within(&activation.syntax, statement, taken.clone()).find(|own| !own.writes.is_empty())?;
    }
    let mut modules = |is_left_out: &dyn Fn(&Line) -> bool, with_other_way: bool| {
        let mut search = Search {
            rank,
            origins,
            names: &names,
            is_left_out,
            followed: FxHashSet::default(),
            modules: BTreeSet::new(),
        };
        let root = &execution.statement(backward).flow;
        let is_forward = |&first: &StepId| {
            execution
                .function(first)
                .is_some_and(|own| own.name == "forward")
        };
        // A library that runs the whole step calls the model from the line of the backward pass.
        let by_library = execution
            .callees(backward, backward + 1)
            .filter(is_forward)
            .last();
        match by_library.filter(|&first| execution.invocation(first).is_none()) {
            _ if is_left_out(&at) => {}
            Some(first) => search.result(first, |flow| Some(flow)),
            None => search.flow(backward, root),
        }
        for own in within(&activation.syntax, statement, other.clone()).filter(|_| with_other_way) {
            search.flow(branch, &own.flow);
            // What a helper of the other way uses is not known.
            search.modules.extend(
                own.flow
                    .callees
                    .iter()
                    .filter(|callee| callee.starts_with("self.") && !names.contains(&callee[5..]))
                    .map(|_| ALL.into()),
            );
        }
        search.modules
    };
    let with = modules(&|_| false, false);
    let without = modules(
        &|line| line.file == activation.file && taken.contains(&line.line),
        true,
    );
    let module = with
        .difference(&without)
        .next()
        .filter(|_| !without.contains(ALL) && !with.contains(ALL))?;
    Some((format!("`{module}`"), backward))
}
