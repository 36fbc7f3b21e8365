//! Which lines communicate, those that have not run included.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Rank;
use super::callees::{Function, functions_in, is_collective, may_communicate};
use super::stakes::within;
use crate::evidence::chain::execution::StepId;
use crate::model::{CallRef, CallView, Line, Op, Role, Site, Text};
use crate::syntax::{Invocation, ScopeId, Statement};

const MOST_CALL_DEPTH: usize = 4;
/// These gather the weights of a sharded model.
const OF_SHARDED_MODELS: [&str; 4] = [
    "get_model_state_dict",
    "get_state_dict",
    "save_checkpoint",
    "save_state",
];

/// A line that communicates, with a call that it was seen to make.
#[derive(Clone)]
pub struct Communication {
    pub at: Line,
    pub call: Option<CallRef>,
}

/// DDP broadcasts in the first forward pass after a reduction, however many passes follow.
pub fn is_once_a_step(call: CallView) -> bool {
    call.op() == Op::Broadcast && call.site().is_within(Role::DdpForward)
}

pub(super) struct CommunicatingLines<'a> {
    rank: Rank<'a>,
    /// Each line that made a collective, itself or through what it called.
    pub seen: FxHashMap<Line, CallRef>,
    executed: FxHashSet<Line>,
    functions: FxHashMap<String, Vec<Function>>,
    /// The answer for each function and depth that has been asked about.
    communicating: RefCell<FxHashMap<(Text, ScopeId, usize), bool>>,
    is_sharded: bool,
    pub backward_communicates: bool,
}

impl<'a> CommunicatingLines<'a> {
    pub fn new(rank: Rank<'a>) -> Self {
        let (job, execution) = (rank.job, rank.execution);
        let (mut seen, mut sites) = (FxHashMap::default(), FxHashSet::default());
        for call in job
            .trace(rank.trace)
            .calls()
            .filter(|call| sites.insert((call.site, call.group)))
        {
            let own = CallRef::new(rank.trace, call.id);
            if !call.is_transfer() && job.group_of(own).ranks.len() > 1 {
                for step in execution.outward(execution.maker(call.id)) {
                    let known = seen.entry(execution.place(step)).or_insert(own);
                    if is_once_a_step(job.call(*known)) && !is_once_a_step(call) {
                        *known = own;
                    }
                }
            }
        }
        let sites = &job.trace(rank.trace).stream.sites;
        let executed: FxHashSet<Line> = rank.steps().map(|step| execution.place(step)).collect();
        Self {
            rank,
            seen,
            functions: functions_in(
                job,
                &crate::model::sorted(executed.iter().map(|line| line.file.clone())),
            ),
            communicating: RefCell::default(),
            executed,
            is_sharded: sites
                .iter()
                .any(|site| site.is_within(Role::Fsdp) || site.is_within(Role::ZeroReduction)),
            backward_communicates: sites.iter().any(Site::is_by_wrapper),
        }
    }

    /// A line that ran is judged by what it did, and any other by what it calls.
    pub fn communication(
        &self,
        file: &Text,
        statement: &Statement,
        depth: usize,
    ) -> Option<Communication> {
        let at = Line {
            file: file.clone(),
            line: statement.line,
        };
        if self.executed.contains(&at) && (depth > 0 || statement.in_line.is_none())
            || self.seen.contains_key(&at)
        {
            return self.seen.get(&at).map(|&call| Communication {
                at,
                call: Some(call),
            });
        }
        let mut calls = statement.invocations.iter();
        calls
            .any(|call| self.call_communicates(call, depth))
            .then_some(Communication { at, call: None })
    }

    pub fn call_communicates(&self, call: &Invocation, depth: usize) -> bool {
        is_collective(call)
            || (call.function == "backward" && self.backward_communicates)
            || (self.is_sharded && OF_SHARDED_MODELS.contains(&&*call.function))
            || (depth < MOST_CALL_DEPTH && self.function_communicates(call, depth))
    }

    /// For a function of the user's that is the only one of its name.
    fn function_communicates(&self, call: &Invocation, depth: usize) -> bool {
        // `torch.save` is not the user's `save`.
        let fits = |function: &&Function| {
            let receiver = call.receiver.as_ref();
            receiver.is_none_or(|own| function.can_have_receiver && own.name != "torch")
        };
        let mut named = self
            .functions
            .get(&call.function)
            .into_iter()
            .flatten()
            .filter(fits);
        let (Some(Function { file, scope, .. }), None) = (named.next(), named.next()) else {
            return false;
        };
        let key = (file.clone(), *scope, depth);
        if let Some(&known) = self.communicating.borrow().get(&key) {
            return known;
        }
        let syntax = self.rank.job.syntax(file);
        let mut body = syntax
            .statements_in(1..=u32::MAX)
            .iter()
            .filter(|own| own.scope == Some(*scope));
        let answer = body.any(|own| self.communication(file, own, depth + 1).is_some());
        self.communicating.borrow_mut().insert(key, answer);
        answer
    }

    pub fn first_in(&self, step: StepId, lines: RangeInclusive<u32>) -> Option<Communication> {
        let (activation, around) = (
            self.rank.execution.activation(step),
            self.rank.execution.statement(step),
        );
        let all: Vec<_> = within(&activation.syntax, around, lines)
            .filter_map(|own| self.communication(&activation.file, own, 0))
            .collect();
        let repeats = |call| !is_once_a_step(self.rank.job.call(call));
        all.iter()
            .find(|own| own.call.is_some_and(repeats))
            .or(all.iter().find(|own| own.call.is_some()))
            .or(all.first())
            .cloned()
    }

    /// Whether lines that have not run call an object or a method that a communicating line calls,
    /// such as a sharded module on a dummy input.
    pub fn calls_the_same(
        &self,
        step: StepId,
        made: &Communication,
        lines: RangeInclusive<u32>,
    ) -> bool {
        let (activation, around) = (
            self.rank.execution.activation(step),
            self.rank.execution.statement(step),
        );
        let callees = |own: &'a Statement| {
            own.flow
                .callees
                .iter()
                .filter(|callee| may_communicate(callee))
        };
        let known: Vec<&String> = activation
            .syntax
            .statement(made.at.line)
            .into_iter()
            .flat_map(callees)
            .collect();
        let has_not_run =
            |own: &&Statement| !self.executed.contains(&made.at.with_number(own.line));
        within(&activation.syntax, around, lines)
            .filter(has_not_run)
            .flat_map(callees)
            .any(|callee| known.contains(&callee))
    }

    pub fn at_call(&self, call: CallRef) -> Option<Communication> {
        Some(Communication {
            at: self.rank.job.user_frame(call)?.place(),
            call: Some(call),
        })
    }
}
