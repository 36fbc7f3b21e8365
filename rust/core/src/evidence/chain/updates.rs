//! The start of a chain whose symptom is a wrong number: the statement that made it wrong.

use std::collections::VecDeque;
use std::ops::Range;

use super::comparison::{Comparison, Match, SIDES};
use super::data::Carrier;
use super::execution::{Execution, ROOT, StepId, ids};
use super::link::{Link, LinkKind};
use super::walk::Walk;
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{InTrace, Line, MarkId, Op, Point, Role, TraceId};
use crate::syntax::{Field, Invocation, Path, Statement, Write};

const MOST_WRITES_FOLLOWED: usize = 64;
/// The functions of torch that draw random numbers, and the methods of its distributions.
const DRAWS: [&str; 12] = [
    "bernoulli",
    "dropout",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "rsample",
    "sample",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Updated<'a> {
    Weights,
    Gradients,
    Settings,
    /// Whether a parameter requires a gradient.
    Freezing,
    /// A buffer, by its name in its module.
    Buffer(&'a str),
}

fn has_field(path: &Path, names: &[&str]) -> bool {
    let is_named = |(Field::Attribute(name) | Field::Key(name)): &Field| names.contains(&&**name);
    path.fields.iter().any(is_named)
}

/// In torch, a function whose name ends in one underscore changes its tensor.
fn is_in_place(function: &str) -> bool {
    function.ends_with('_') && !function.ends_with("__") && function != "requires_grad_"
}

fn updates(statement: &Statement, what: Updated) -> bool {
    let writes = |names: &[&str]| {
        statement
            .writes
            .iter()
            .any(|Write { path, .. }| has_field(path, names))
    };
    match what {
        Updated::Weights => {
            writes(&["data", "weight", "bias"])
                || statement.calls(|name| is_in_place(name) || name == "load_state_dict")
        }
        Updated::Gradients => {
            writes(&["grad"])
                || statement
                    .calls(|name| is_in_place(name) || ["zero_grad", "backward"].contains(&name))
        }
        Updated::Buffer(name) => {
            let is_changed_in_place = |call: &Invocation| {
                let target = call
                    .receiver
                    .iter()
                    .chain(call.arguments.first().and_then(|first| first.path.as_ref()));
                is_in_place(&call.function)
                    && target.into_iter().any(|path| has_field(path, &[name]))
            };
            writes(&[name]) || statement.invocations.iter().any(is_changed_in_place)
        }
        Updated::Freezing => {
            writes(&["requires_grad"]) || statement.calls(|name| name == "requires_grad_")
        }
        Updated::Settings => {
            writes(&["lr", "param_groups", "momentum", "betas", "weight_decay"])
                || statement.calls(|name| ["step", "load_state_dict"].contains(&name))
        }
    }
}

/// The steps of a stretch of events that could have changed something, latest first. An optimizer's
/// own step is none of them.
fn candidates(execution: &Execution, window: Range<usize>, what: Updated) -> Vec<StepId> {
    let marked = crate::model::sorted(execution.marked.iter().copied());
    let is_candidate = |&step: &StepId| {
        let is_optimizers = what == Updated::Settings && marked.binary_search(&step).is_ok();
        window.contains(&execution.steps[step].position)
            && updates(execution.statement(step), what)
            && !is_optimizers
    };
    ids(ROOT + 1..execution.end.next)
        .rev()
        .filter(is_candidate)
        .collect()
}

/// Why two sides came to hold different numbers within some of their events: a decision under which
/// only one of them made an update. Failing that, it is the last update that both made.
pub fn of_update(
    job: &AlignedJob,
    sides: [&[Point]; 2],
    windows: &[Range<usize>; 2],
    what: Updated,
) -> Vec<Link> {
    let history = SharedHistory::new(job, sides.concat());
    let Some(comparison) = Comparison::between(&history, sides.map(|side| side[0])) else {
        return Vec::new();
    };
    let steps = SIDES.map(|side| {
        let window = since_broadcast(job, sides[side][0].trace(), windows[side].clone(), what);
        candidates(comparison.executions[side], window, what)
    });
    let one_sided = SIDES.into_iter().filter_map(|side| {
        steps[side]
            .iter()
            .find_map(|&step| match comparison.matches[side][step] {
                Match::Apart(split) => Some((split, side, step)),
                _ => None,
            })
    });
    let mut walk = Walk::new(&history, &comparison, sides);
    let (side, step) = match (one_sided.max(), steps[0].first()) {
        (Some((_, side, step)), _) => {
            walk.behind_step(side, step);
            (side, step)
        }
        (None, Some(&step)) => (0, step),
        (None, None) => return Vec::new(),
    };
    walk.links.push(Link::new(
        comparison.executions[side].place(step),
        LinkKind::Call,
    ));
    walk.links
}

/// What was done to the starting weights before DDP sent them to all ranks is undone.
fn since_broadcast(
    job: &AlignedJob,
    trace: TraceId,
    window: Range<usize>,
    what: Updated,
) -> Range<usize> {
    let Some(log) = job
        .log(trace)
        .filter(|_| window.start == 0 && what == Updated::Weights)
    else {
        return window;
    };
    let mut sent = job.trace(trace).calls().filter(|call| {
        call.op() == Op::Broadcast
            && !call.site().is_within(Role::ModuleCall)
            && log.position(call.id) < window.end
    });
    sent.next_back().map_or(0, |call| log.position(call.id))..window.end
}

/// Whether a forward pass of the user's computes something else from a buffer.
pub fn feeds_forward_pass(job: &AlignedJob, trace: TraceId, buffer: &str) -> bool {
    let Some(execution) = job.execution(trace) else {
        return false;
    };
    let is_forward = |step| {
        execution
            .function(step)
            .is_some_and(|function| function.name == "forward")
    };
    ids(ROOT + 1..execution.end.next).any(|step| {
        let statement = execution.statement(step);
        let mut read = statement.reads.iter().chain(&statement.receivers);
        read.any(|path| has_field(path, &[buffer]))
            && (statement.returns
                || statement
                    .writes
                    .iter()
                    .any(|write| write.path.fields.is_empty()))
            && !updates(statement, Updated::Buffer(buffer))
            && execution.outward(step).any(is_forward)
    })
}

/// The draw of random numbers that flows into what a line read when it last ran. If its first run
/// went well, only a draw after that counts.
pub fn of_random_draw(
    job: &AlignedJob,
    trace: TraceId,
    at: &Line,
    began_well: bool,
) -> Option<Link> {
    let execution = job.execution(trace)?;
    let mut runs = ids(ROOT + 1..execution.end.next).filter(|&step| execution.is_at(step, at));
    let first = runs.next()?;
    let (reader, floor) = if began_well {
        (runs.next_back()?, first)
    } else {
        (first, ROOT)
    };
    let is_draw = |statement: &Statement| statement.calls(|name| DRAWS.contains(&name));
    let (write, path) = nearest_source(execution, reader, floor, is_draw)?;
    Some(Link {
        carrier: Some(Carrier::Variable(path.to_string())),
        ..Link::new(execution.place(write), LinkKind::Assignment)
    })
}

/// The statement that flows into a backward pass and uses the model inside DDP's wrapper: through
/// its `module`, or by the name under which it was handed to DDP.
pub fn of_bypass(job: &AlignedJob, trace: TraceId, backward: MarkId) -> Option<Link> {
    let execution = job.execution(trace)?;
    let layouts = &job.log(trace)?.numbers.layouts;
    let mut inner_models: Vec<Path> = Vec::new();
    for layout in layouts.iter().filter(|layout| !layout.are_buffers) {
        if let Some((_, Some(at))) = layout.first.first()
            && let Some(wrapping) = job.syntax(&at.file).statement(at.line)
        {
            let is_kept = |path: &Path| wrapping.writes.iter().all(|write| write.path != *path);
            let firsts = wrapping.invocations.iter();
            let firsts = firsts.filter_map(|call| call.arguments.first()?.path.clone());
            inner_models.extend(firsts.filter(is_kept));
        }
    }
    let uses_inner_model = |statement: &Statement| {
        let is_inner = |path| has_field(path, &["module"]) || inner_models.contains(path);
        statement.receivers.iter().any(is_inner) || statement.calls(|name| name == "module")
    };
    let reader = execution.marked[backward];
    if uses_inner_model(execution.statement(reader)) {
        return None;
    }
    // Anything before the previous pass is set-up.
    let floor = execution.earlier_runs(reader).next().unwrap_or(ROOT);
    let (write, _) = nearest_source(execution, reader, floor, uses_inner_model)?;
    let is_wrapping = execution
        .calls_within(job.log(trace)?, write)
        .any(|call| job.trace(trace).call(call).op() == Op::Broadcast);
    (!is_wrapping).then(|| Link::new(execution.place(write), LinkKind::Call))
}

/// The nearest wanted step after `floor` whose result flows into a reader, and what it wrote.
fn nearest_source(
    execution: &Execution,
    reader: StepId,
    floor: StepId,
    is_wanted: impl Fn(&Statement) -> bool,
) -> Option<(StepId, &Path)> {
    let mut pending = VecDeque::from([reader]);
    for _ in 0..MOST_WRITES_FOLLOWED {
        let step = pending.pop_front()?;
        let statement = execution.statement(step);
        for path in statement.reads.iter().chain(&statement.receivers) {
            let writes = execution.writes(step, path).steps;
            let Some(&(write, _)) = writes.first().filter(|&&(write, _)| write > floor) else {
                continue;
            };
            if is_wanted(execution.statement(write)) {
                return Some((write, path));
            }
            pending.push_back(write);
        }
    }
    None
}
