//! Whether the ways of a decision communicate differently, the way that was not taken included.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::callees::{Function, functions_in, is_collective};
use super::origins::Origins;
use super::{Rank, parameters};
use crate::evidence::chain::execution::StepId;
use crate::model::{CallRef, CallView, Line, Op, Role, Site, Text};
use crate::syntax::{InLine, Invocation, Jump, Kind, ScopeId, Statement, Syntax};

const MOST_CALL_DEPTH: usize = 4;
/// These gather the weights of a sharded model.
const OF_SHARDED_MODELS: [&str; 4] = [
    "get_model_state_dict",
    "get_state_dict",
    "save_checkpoint",
    "save_state",
];
/// An exception that is caught by one of these names ends a loop or a program on purpose.
const NO_ACCIDENTS: [&str; 7] = [
    "AttributeError",
    "ImportError",
    "KeyboardInterrupt",
    "ModuleNotFoundError",
    "StopIteration",
    "SystemExit",
    "TypeError",
];

/// A line that communicates, with a call that it was seen to make.
#[derive(Clone)]
pub struct Communication {
    pub at: Line,
    pub call: Option<CallRef>,
}

pub enum Stake {
    /// Only one way makes it.
    Guards(Communication),
    /// One way jumps past it. `None` is an exit from the program.
    Skips {
        jump: Option<Jump>,
        past: Communication,
        is_nested: bool,
    },
    /// Each turn of the loop makes it.
    Repeats(Communication),
    /// An exception that is caught at `handler` leaves it out.
    Caught { handler: Line, past: Communication },
    /// The ranks must give it tensors of one size.
    Sizes(Communication),
    /// Only one way uses this module.
    Parameter {
        module: String,
        backward: Communication,
    },
}

impl Stake {
    pub fn communication(&self) -> &Communication {
        match self {
            Self::Guards(own) | Self::Repeats(own) | Self::Sizes(own) => own,
            Self::Skips { past, .. } | Self::Caught { past, .. } => past,
            Self::Parameter { backward, .. } => backward,
        }
    }

    pub(super) fn is_nested(&self) -> bool {
        matches!(
            self,
            Self::Skips {
                is_nested: true,
                ..
            }
        )
    }

    /// The line to report, given that of the statement that ran.
    pub(super) fn line(&self, at: Line) -> Line {
        if let Self::Caught { handler, .. } = self {
            handler.clone()
        } else {
            at
        }
    }
}

/// DDP broadcasts in the first forward pass after a reduction, however many passes follow.
fn is_once_a_step(call: CallView) -> bool {
    call.op() == Op::Broadcast && call.site().is_within(Role::DdpForward)
}

/// The lines of the two ways of a branch. A way on the header's own line is in neither.
pub(super) fn ways(branch: &Statement) -> [RangeInclusive<u32>; 2] {
    [
        branch.last_line + 1..=branch.body_end,
        branch.body_end + 1..=branch.end,
    ]
}

/// The statements of some lines that run with the function around them.
pub(super) fn within<'a>(
    syntax: &'a Syntax,
    around: &'a Statement,
    lines: RangeInclusive<u32>,
) -> impl Iterator<Item = &'a Statement> {
    syntax
        .statements_in(lines)
        .iter()
        .filter(|own| own.scope == around.scope)
}

pub(super) struct Stakes<'a> {
    rank: Rank<'a>,
    /// Each line that made a collective, itself or through what it called.
    seen: FxHashMap<Line, CallRef>,
    executed: FxHashSet<Line>,
    functions: FxHashMap<String, Vec<Function>>,
    /// The answer for each function and depth that has been asked about.
    communicating: RefCell<FxHashMap<(Text, ScopeId, usize), bool>>,
    is_sharded: bool,
    backward_communicates: bool,
}

impl<'a> Stakes<'a> {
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

    pub fn may_decide(&self, step: StepId) -> bool {
        let statement = self.rank.execution.statement(step);
        matches!(statement.kind, Kind::Branch | Kind::Loop)
            || statement.is_try
            || statement.in_line.is_some()
            || statement.invocations.iter().any(is_collective)
    }

    /// A line that ran is judged by what it did, and any other by what it calls.
    fn communication(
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
        let communicates = |call: &Invocation| {
            is_collective(call)
                || (call.function == "backward" && self.backward_communicates)
                || (self.is_sharded && OF_SHARDED_MODELS.contains(&&*call.function))
                || (depth < MOST_CALL_DEPTH && self.function_communicates(call, depth))
        };
        statement
            .invocations
            .iter()
            .any(communicates)
            .then_some(Communication { at, call: None })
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

    fn first_in(&self, step: StepId, lines: RangeInclusive<u32>) -> Option<Communication> {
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

    /// The lines that a jump from within a statement leaves out.
    pub fn skipped_lines(&self, step: StepId, jump: Option<Jump>) -> RangeInclusive<u32> {
        let (syntax, from) = (
            &self.rank.execution.activation(step).syntax,
            self.rank.execution.statement(step),
        );
        let end_of = |line: Option<&u32>| {
            line.and_then(|&line| syntax.statement(line))
                .map_or(from.end, |own| own.body_end)
        };
        match jump {
            Some(Jump::Continue) => from.end + 1..=end_of(from.loops.last()),
            Some(Jump::Break) => {
                from.loops.last().copied().unwrap_or(from.end + 1)..=end_of(from.loops.last())
            }
            _ => from.loops.first().copied().unwrap_or(from.end + 1)..=u32::MAX,
        }
    }

    /// The first jump out of the statement from some lines, and whether another condition guards it.
    fn jump_in(
        &self,
        step: StepId,
        lines: RangeInclusive<u32>,
        guard: Option<u32>,
    ) -> Option<(Option<Jump>, bool)> {
        let (syntax, around) = (
            &self.rank.execution.activation(step).syntax,
            self.rank.execution.statement(step),
        );
        let jump = |own: &Statement| {
            let exit = own
                .invocations
                .iter()
                .find(|call| ["exit", "quit", "_exit"].contains(&&*call.function));
            let jump = match (own.jump, exit) {
                (Some(Jump::Break | Jump::Continue), _) if own.loops != around.loops => {
                    return None;
                }
                // A failing status ends the job as loudly as an exception does.
                (None, Some(exit)) => exit
                    .arguments
                    .iter()
                    .any(|status| !status.is_zero)
                    .then_some(Jump::Raise),
                (jump, _) => Some(jump?),
            };
            let is_nested = own.line != around.line
                && (own.kind == Kind::Branch || (own.guard != guard && own.guard != around.guard));
            Some((jump, is_nested))
        };
        let all: Vec<_> = within(syntax, around, lines).filter_map(jump).collect();
        let always = all.iter().find(|(_, is_nested)| !is_nested);
        always
            .filter(|_| {
                all.iter().all(|own| own.0 == Some(Jump::Raise))
                    || always.is_some_and(|own| own.0 != Some(Jump::Raise))
            })
            .or(all.iter().find(|own| own.0 != Some(Jump::Raise)))
            .copied()
    }

    fn of_branch(&self, steps: &[StepId], origins: &mut Origins<'a>) -> Option<Stake> {
        let (step, branch) = (steps[0], self.rank.execution.statement(steps[0]));
        let [body, rest] = ways(branch);
        let both = [
            if body.is_empty() {
                branch.header()
            } else {
                body
            },
            rest,
        ];
        let jumps = both
            .clone()
            .map(|lines| self.jump_in(step, lines, Some(branch.line)));
        if jumps
            .iter()
            .flatten()
            .any(|&(jump, _)| jump == Some(Jump::Raise))
        {
            return None;
        }
        let own = both.map(|lines| self.first_in(step, lines));
        for side in 0..2 {
            let Some((jump, is_nested)) =
                jumps[side].filter(|own| jumps[1 - side].is_none_or(|other| other.0 != own.0))
            else {
                continue;
            };
            let past = own[1 - side]
                .clone()
                .or_else(|| self.first_in(step, self.skipped_lines(step, jump)));
            let leaves_for_good = jump != Some(Jump::Continue) && !branch.loops.is_empty();
            let past = past.or_else(|| {
                self.seen
                    .values()
                    .max()
                    .filter(|_| jump.is_none())
                    .and_then(|&call| self.at_call(call))
            });
            // A way that communicates before it jumps may be making up for what it leaves out.
            match (past, &own[side]) {
                (Some(past), made) if made.is_none() || leaves_for_good => {
                    return Some(Stake::Skips {
                        jump,
                        past,
                        is_nested,
                    });
                }
                (Some(_), _) => return None,
                _ => {}
            }
        }
        match own {
            [Some(only), None] | [None, Some(only)] => Some(Stake::Guards(only)),
            _ if self.backward_communicates
                && own
                    .iter()
                    .flatten()
                    .all(|own| self.starts_backward(&own.at))
                && origins.of_decision(step).is_some() =>
            {
                let skipped = jumps[0]
                    .filter(|own| own.0.is_some())
                    .map(|(jump, _)| self.skipped_lines(step, jump));
                let (module, backward) = parameters::left_out(self.rank, step, skipped, origins)?;
                let at = self.rank.execution.place(backward);
                Some(Stake::Parameter {
                    module,
                    backward: Communication {
                        call: self.seen.get(&at).copied(),
                        at,
                    },
                })
            }
            _ => None,
        }
    }

    fn starts_backward(&self, at: &Line) -> bool {
        let syntax = self.rank.job.syntax(&at.file);
        syntax
            .statement(at.line)
            .is_some_and(|own| own.calls(|name| name == "backward"))
    }

    fn at_call(&self, call: CallRef) -> Option<Communication> {
        Some(Communication {
            at: self.rank.job.user_frame(call)?.place(),
            call: Some(call),
        })
    }

    fn of_try(&self, step: StepId) -> Option<Stake> {
        let (activation, attempt) = (
            self.rank.execution.activation(step),
            self.rank.execution.statement(step),
        );
        let [body, rest] = ways(attempt);
        // One that leaves its loop on success tries again after an exception.
        if self
            .jump_in(step, body.clone(), attempt.guard)
            .is_some_and(|own| {
                own == (Some(Jump::Break), false)
                    || own == (Some(Jump::Return), false) && !attempt.loops.is_empty()
            })
        {
            return None;
        }
        let mut handlers = within(&activation.syntax, attempt, rest)
            .filter(|own| own.kind == Kind::Except && own.guard == attempt.guard);
        handlers.find_map(|handler| {
            let lines = handler.line..=handler.body_end;
            let is_accident = handler.reads.is_empty()
                || handler
                    .reads
                    .iter()
                    .any(|name| !NO_ACCIDENTS.contains(&&*name.name));
            let jump = self.jump_in(step, lines.clone(), attempt.guard);
            if !is_accident
                || jump.is_some_and(|own| own.0 == Some(Jump::Raise))
                || self.first_in(step, lines).is_some()
            {
                return None;
            }
            let skipped = || self.first_in(step, self.skipped_lines(step, jump?.0));
            let past = self
                .first_in(step, body.clone())
                .or_else(skipped)
                .filter(|past| past.call.is_some())?;
            Some(Stake::Caught {
                handler: Line {
                    file: activation.file.clone(),
                    line: handler.line,
                },
                past,
            })
        })
    }

    /// Under `join`, ranks may run out of data at different times.
    fn is_joined(&self, step: StepId) -> bool {
        let execution = self.rank.execution;
        let mut headers = execution
            .outward(step)
            .flat_map(|own| execution.enclosing_withs(own));
        headers.any(|header| {
            execution
                .statement(header)
                .calls(|name| name.to_ascii_lowercase().starts_with("join"))
        })
    }

    /// `steps` are the runs of one statement.
    pub fn of(&self, steps: &[StepId], origins: &mut Origins<'a>) -> Option<Stake> {
        let (step, execution) = (steps[0], self.rank.execution);
        let (statement, file) = (execution.statement(step), &execution.activation(step).file);
        let own = || self.communication(file, statement, 0);
        let stake = match statement.kind {
            Kind::Branch => self.of_branch(steps, origins),
            Kind::Loop => {
                let syntax = &execution.activation(step).syntax;
                let body = within(syntax, statement, statement.line..=statement.body_end);
                let mut all = body.filter_map(|own| self.communication(file, own, 0));
                let repeats = |call| !is_once_a_step(self.rank.job.call(call));
                all.find(|own| own.call.is_some_and(repeats))
                    .map(Stake::Repeats)
            }
            _ if statement.is_try => self.of_try(step),
            _ if statement.in_line == Some(InLine::Loop)
                && statement.invocations.iter().any(is_collective) =>
            {
                own().map(Stake::Repeats)
            }
            _ => own()
                .filter(|own| own.call.is_some_and(|call| self.needs_one_size(call)))
                .map(Stake::Sizes),
        };
        stake.filter(|stake| {
            !(matches!(stake, Stake::Repeats(_) | Stake::Skips { .. }) && self.is_joined(step))
        })
    }

    fn needs_one_size(&self, call: CallRef) -> bool {
        let call = self.rank.job.call(call);
        matches!(call.op(), Op::AllGather | Op::AllReduce | Op::Gather)
            && !call.site().is_within(Role::ObjectCollective)
            && !call.site().is_by_wrapper()
    }
}
