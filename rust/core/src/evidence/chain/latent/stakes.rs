//! Whether the ways of a decision communicate differently, the way that was not taken included.

use std::ops::RangeInclusive;

use super::callees::is_collective;
use super::communication::{CommunicatingLines, Communication, is_once_a_step};
use super::origins::Origins;
use super::{Rank, parameters};
use crate::evidence::chain::execution::StepId;
use crate::model::{CallRef, Line, Op, Role};
use crate::syntax::{Jump, Kind, Path, Statement, Syntax};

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

fn suppresses(statement: &Statement) -> bool {
    statement.kind == Kind::With && statement.calls(|name| name == "suppress")
}

/// Whether the exceptions that a statement catches may come by accident.
fn catches_accidents(handler: &Statement) -> bool {
    let is_accident = |name: &Path| !NO_ACCIDENTS.contains(&&*name.name);
    handler.reads.is_empty() || handler.reads.iter().any(is_accident)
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
    lines: CommunicatingLines<'a>,
}

impl<'a> Stakes<'a> {
    pub fn new(rank: Rank<'a>) -> Self {
        Self {
            rank,
            lines: CommunicatingLines::new(rank),
        }
    }

    pub fn may_decide(&self, step: StepId) -> bool {
        let statement = self.rank.execution.statement(step);
        matches!(statement.kind, Kind::Branch | Kind::Loop)
            || statement.is_try
            || (suppresses(statement) && !self.rank.execution.steps[step].leaves_with)
            || statement.in_line.is_some()
            || statement.invocations.iter().any(is_collective)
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
        let [body, mut rest] = ways(branch);
        if branch.is_case {
            let whole = self.rank.execution.statement(self.rank.with_subject(step));
            rest = *rest.start()..=whole.end;
        }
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
        let own = both.clone().map(|lines| self.lines.first_in(step, lines));
        for side in 0..2 {
            let Some((jump, is_nested)) =
                jumps[side].filter(|own| jumps[1 - side].is_none_or(|other| other.0 != own.0))
            else {
                continue;
            };
            let past = own[1 - side]
                .clone()
                .or_else(|| self.lines.first_in(step, self.skipped_lines(step, jump)));
            let leaves_for_good = jump != Some(Jump::Continue) && !branch.loops.is_empty();
            let past = past.or_else(|| {
                self.lines
                    .seen
                    .values()
                    .max()
                    .filter(|_| jump.is_none())
                    .and_then(|&call| self.lines.at_call(call))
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
            [Some(only), None] if self.lines.calls_the_same(step, &only, both[1].clone()) => None,
            [None, Some(only)] if self.lines.calls_the_same(step, &only, both[0].clone()) => None,
            [Some(only), None] | [None, Some(only)] => Some(Stake::Guards(only)),
            _ if self.lines.backward_communicates
                && own
                    .iter()
                    .flatten()
                    .all(|own| self.starts_backward(&own.at))
                && origins.of_decision(step).is_some() =>
            {
                let skipped = jumps[0]
                    .filter(|own| own.0.is_some())
                    .map(|(jump, _)| self.skipped_lines(step, jump));
                let (module, backward) = parameters::detached(self.rank, step, origins)
                    .or_else(|| parameters::left_out(self.rank, step, skipped, origins))?;
                Some(self.of_parameter(module, backward))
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
            let jump = self.jump_in(step, lines.clone(), attempt.guard);
            if !catches_accidents(handler)
                || jump.is_some_and(|own| own.0 == Some(Jump::Raise))
                || self.lines.first_in(step, lines).is_some()
            {
                return None;
            }
            let skipped = || self.lines.first_in(step, self.skipped_lines(step, jump?.0));
            let past = self
                .lines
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
        let own = || self.lines.communication(file, statement, 0);
        let stake = match statement.kind {
            Kind::Branch => self.of_branch(steps, origins),
            Kind::Loop => {
                let syntax = &execution.activation(step).syntax;
                let body = within(syntax, statement, statement.line..=statement.body_end);
                let mut all = body.filter_map(|own| self.lines.communication(file, own, 0));
                let repeats = |call| !is_once_a_step(self.rank.job.call(call));
                all.find(|own| own.call.is_some_and(repeats))
                    .map(Stake::Repeats)
                    .or_else(|| self.of_modules_in_turn(step))
            }
            _ if statement.is_try => self.of_try(step),
            _ if suppresses(statement) => {
                let past = self.lines.first_in(step, ways(statement)[0].clone());
                let past = past.filter(|past| past.call.is_some() && catches_accidents(statement));
                past.map(|past| Stake::Caught {
                    handler: execution.place(step),
                    past,
                })
            }
            _ if statement.invocations.iter().any(|call| {
                call.repeated_by.is_some() && self.lines.call_communicates(call, 0)
            }) =>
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

    fn of_modules_in_turn(&self, header: StepId) -> Option<Stake> {
        let (module, backward) = parameters::picked_in_turn(self.rank, header)?;
        self.lines
            .backward_communicates
            .then(|| self.of_parameter(module, backward))
    }

    fn of_parameter(&self, module: String, backward: StepId) -> Stake {
        let at = self.rank.execution.place(backward);
        let call = self.lines.seen.get(&at).copied();
        Stake::Parameter {
            module,
            backward: Communication { at, call },
        }
    }

    fn needs_one_size(&self, call: CallRef) -> bool {
        let call = self.rank.job.call(call);
        matches!(call.op(), Op::AllGather | Op::AllReduce | Op::Gather)
            && !call.site().is_within(Role::ObjectCollective)
            && !call.site().is_by_wrapper()
    }
}
