//! Finds where the result of an asynchronous collective was used with no wait before it.

use rustc_hash::FxHashSet;

use super::AlignedJob;
use super::chain::{Execution, StepId, ids};
use crate::model::{CallRef, CallView, EventLog, Line, Op, TraceId};
use crate::syntax::{Field, Path, Statement, WriteKind};

/// How many statements after the call are looked through.
const REACH: usize = 4096;
/// The methods of a tensor that read its elements.
const READERS: [&str; 14] = [
    "clone", "cpu", "div", "div_", "item", "max", "mean", "mul", "mul_", "norm", "numpy", "sqrt",
    "sum", "tolist",
];
/// The other ways to wait, of which the journal has no record.
const UNRECORDED_WAITS: [&str; 8] = [
    "wait",
    "synchronize",
    "wait_stream",
    "wait_event",
    "wait_all",
    "is_completed",
    "get_future",
    "block_current_stream",
];

pub struct EarlyUse {
    pub call: CallRef,
    pub tensor: String,
    pub used_at: Line,
}

impl AlignedJob {
    /// The user's own line passed `async_op`.
    pub fn is_asynchronous(&self, call: CallView) -> bool {
        let recorded = call.site().asynchronous;
        call.site()
            .user_frame()
            .filter(|_| recorded != Some(false))
            .is_some_and(|frame| {
                self.source_text(&frame.file)
                    .is_some_and(|source| source.contains("async_op"))
                    && self
                        .syntax(&frame.file)
                        .statement(frame.line)
                        .is_some_and(|statement| {
                            statement.asynchronous_call(recorded.is_some()).is_some()
                        })
            })
    }
}

/// Only the first call from each site is followed.
pub fn first_early_use(job: &AlignedJob, trace: TraceId) -> Option<EarlyUse> {
    let log = job.log(trace)?;
    log.sources
        .values()
        .find(|source| source.contains("async_op"))?;
    let mut sites = FxHashSet::default();
    let calls = job.trace(trace).calls().filter(|call| {
        matches!(call.op(), Op::AllReduce | Op::AllGather | Op::ReduceScatter)
            && sites.insert(call.site)
            && job.is_asynchronous(*call)
    });
    let mut calls = calls.map(|call| CallRef::new(trace, call.id));
    calls.find_map(|call| early_use(job.execution(trace)?, log, call))
}

fn may_wait(statement: &Statement) -> bool {
    statement.calls(|name| UNRECORDED_WAITS.contains(&name))
}

fn early_use(execution: &Execution, log: &EventLog, call: CallRef) -> Option<EarlyUse> {
    let maker = execution.maker(call.call);
    let statement = execution.statement(maker);
    let invocation = statement.asynchronous_call(true)?;
    let tensor = invocation
        .arguments
        .first()
        .filter(|first| first.keyword.is_none())?
        .path
        .as_ref()?;
    if statement.returns || may_wait(statement) {
        return None;
    }
    let written = statement.writes.iter().map(|write| &write.path);
    let handles: Vec<&Path> = written
        .filter(|&path| Some(path) != invocation.receiver.as_ref())
        .collect();
    let is_gradient = tensor.fields.contains(&Field::Attribute("grad".into()));
    let own_steps = execution.activation(maker).steps.clone();
    let mut is_named = true;
    for step in ids(execution.steps[maker].end..execution.end.next).take(REACH) {
        let later = execution.statement(step);
        let until = execution
            .steps
            .get(execution.steps[step].end)
            .map_or(log.events.len(), |next| next.position);
        if log.has_wait_in(log.position(call.call)..until) {
            return None;
        } else if later.asynchronous_call(true).is_some() {
            continue;
        }
        // Once the handle is passed on, or another call has blocked, the result may be there.
        let is_passed_on = later.reads.iter().any(|path| handles.contains(&path));
        if may_wait(later) || is_passed_on || makes_a_call(execution, log, step) {
            return None;
        }
        let is_here = execution.activation(step).steps == own_steps;
        if (is_here && is_named && reads_elements(later, tensor))
            || (is_gradient && handles.is_empty() && later.calls(|name| name == "step"))
        {
            let (tensor, used_at) = (tensor.to_string(), execution.place(step));
            return Some(EarlyUse {
                call,
                tensor,
                used_at,
            });
        }
        let mut replaced = later
            .writes
            .iter()
            .filter(|write| write.kind == WriteKind::Replaces);
        is_named &= !(is_here && replaced.any(|write| write.path.name == tensor.name));
    }
    None
}

fn makes_a_call(execution: &Execution, log: &EventLog, step: StepId) -> bool {
    execution.calls_within(log, step).next().is_some()
}

fn reads_elements(statement: &Statement, tensor: &Path) -> bool {
    statement.operands.contains(tensor)
        || statement.invocations.iter().any(|call| {
            call.receiver.as_ref() == Some(tensor) && READERS.contains(&&*call.function)
        })
}
