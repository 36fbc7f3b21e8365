//! Follows a value back until it is shown to be each rank's own. What comes out of a collective is
//! agreed, and where neither is shown the answer is no.

mod expressions;
mod functions;
mod loops;
mod random;
mod variables;

use rustc_hash::FxHashSet;

use super::Rank;
use super::callees::is_collective;
use super::sources;
use super::stakes::{Stake, within};
use crate::evidence::chain::execution::StepId;
use crate::model::{Line, Op, Role, Site, TraceId, Value};
use crate::syntax::{Field, Flow, Kind, Path, Statement, Write};

// Each variable that is followed costs a pass over the steps before it.
const MOST_STEPS_SCANNED: usize = 8_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The variable of this name was seen to differ.
    Differs(String),
    Batch,
    Loss,
    Gradient,
    Random,
    Clock,
    File,
    Machine,
    Signal,
    Exception,
    /// Every so many items of some data, from the rank's own number on.
    Shard,
    /// The rank's own row of an array.
    Row,
    /// The rank's number itself, which only says whether a seed is the rank's own.
    Rank,
}

#[derive(Clone)]
pub struct Origin {
    pub source: Source,
    pub at: Option<Line>,
    /// The last decision that it came through.
    pub decided_at: Option<Line>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Aspect {
    Value,
    Length,
    /// The length of a tensor, which may be joined from the items of a list.
    Size,
    /// Whether it is `None`.
    Presence,
    /// Whether it is worked out from the rank's number.
    Rank,
}

pub(super) struct Origins<'a> {
    rank: Rank<'a>,
    ranks: &'a [Rank<'a>],
    followed: FxHashSet<(StepId, Path, Aspect)>,
    /// The steps that may set the handler of a signal.
    signal_calls: Vec<StepId>,
    scanned: usize,
    depth: usize,
}

fn is_same_variable(a: &Path, b: &Path) -> bool {
    a == b
        || (!a.fields.is_empty() && a.fields.last() == b.fields.last())
        || (a.name == b.name && a.fields.starts_with(&b.fields) && a.name != "self")
}

/// The part of a tuple that a statement gives to one of its targets, or the entry of a dictionary
/// that the path goes on to.
pub(super) fn part_for<'f>(
    flow: &'f Flow,
    assignment: &Statement,
    path: &Path,
) -> Option<&'f Flow> {
    let targets: Vec<&Write> = assignment.writes.iter().rev().collect();
    match targets
        .iter()
        .position(|write| is_same_variable(path, &write.path))
    {
        Some(index) if targets.len() > 1 && flow.parts.len() == targets.len() => {
            Some(&flow.parts[index])
        }
        _ if targets.len() > 1 && !flow.parts.is_empty() => None,
        _ => Some(entry_for(flow, path).unwrap_or(flow)),
    }
}

pub(super) fn entry_for<'f>(flow: &'f Flow, path: &Path) -> Option<&'f Flow> {
    let [Field::Key(key)] = &path.fields[..] else {
        return None;
    };
    let entry = flow.entries.iter().find(|(name, _)| name == key);
    entry.map(|(_, flow)| flow)
}

impl<'a> Origins<'a> {
    pub fn new(rank: Rank<'a>, ranks: &'a [Rank<'a>]) -> Self {
        Self {
            rank,
            ranks,
            followed: FxHashSet::default(),
            signal_calls: rank
                .steps()
                .filter(|&step| {
                    rank.execution
                        .statement(step)
                        .calls(|name| name == "signal")
                })
                .collect(),
            scanned: 0,
            depth: 0,
        }
    }

    pub fn start_anew(&mut self) {
        self.followed.clear();
    }

    pub fn may_scan(&mut self, step: StepId) -> bool {
        self.scanned += step.index();
        self.scanned < MOST_STEPS_SCANNED
    }

    fn here(&self, step: StepId, source: Source) -> Origin {
        Origin {
            source,
            at: Some(self.rank.execution.place(step)),
            decided_at: None,
        }
    }

    pub fn of_stake(&mut self, step: StepId, stake: &Stake) -> Option<Origin> {
        let statement = self.rank.execution.statement(step);
        self.start_anew();
        match stake {
            Stake::Caught { .. } => Some(Origin {
                source: Source::Exception,
                at: None,
                decided_at: None,
            }),
            Stake::Sizes(_) => {
                let mut arguments = statement
                    .invocations
                    .iter()
                    .filter(|call| is_collective(call))
                    .flat_map(|call| call.arguments.iter().take(2));
                arguments.find_map(|argument| self.of_flow(step, &argument.flow, Aspect::Size))
            }
            Stake::Repeats(_) if statement.kind != Kind::Loop => {
                let calls = statement.invocations.iter();
                let mut repeated = calls.filter_map(|call| call.repeated_by.as_deref());
                self.of_flow(step, repeated.next()?, Aspect::Length)
            }
            Stake::Repeats(_) => self.of_turns(step),
            Stake::Parameter { .. } if statement.kind == Kind::Loop => self.of_turns(step),
            _ => self.of_decision(step),
        }
    }

    /// Whether the way that communicates also writes the file that the decision looks for.
    fn writes_the_file(&self, step: StepId, stake: &Stake) -> bool {
        let execution = self.rank.execution;
        let (branch, syntax) = (
            execution.statement(step),
            &execution.activation(step).syntax,
        );
        let end = if matches!(stake, Stake::Skips { .. }) {
            u32::MAX
        } else {
            branch.end
        };
        within(syntax, branch, branch.line..=end).any(|own| {
            let mut named = own.reads.iter().chain(&own.receivers);
            own.calls(sources::writes_file)
                && named.any(|path| path.name != "os" && branch.flow.values.contains(path))
        })
    }

    /// Whether it can differ between the ranks that share the call, and from one run to the next.
    pub fn can_vary(&self, origin: &Origin, stake: &Stake, steps: &[StepId]) -> bool {
        let job = self.rank.job;
        match origin.source {
            // A file that is looked for once, as a checkpoint is, is mostly there for all or for none.
            Source::File => steps.len() > 1 || self.writes_the_file(steps[0], stake),
            Source::Exception | Source::Row => steps.len() > 1,
            Source::Batch | Source::Loss | Source::Gradient => {
                let first = |trace: TraceId| {
                    job.log(trace)
                        .and_then(|log| log.numbers.losses.first())
                        .map(|loss| loss.size.to_bits())
                };
                let differ = |traces: Vec<TraceId>| {
                    traces.iter().any(|&trace| first(trace) != first(traces[0]))
                };
                let members = stake.communication().call.map(|call| {
                    job.group_of(call)
                        .members
                        .iter()
                        .map(|own| own.trace)
                        .collect()
                });
                let averages = job
                    .trace(self.rank.trace)
                    .stream
                    .sites
                    .iter()
                    .any(Site::is_by_wrapper);
                // A test may give all ranks the same data, but ranks that split a model always have the same loss.
                let splits = job.parallelism().layers[self.rank.trace].is_some();
                differ(members.unwrap_or_else(|| job.trace_ids().collect()))
                    || (!splits && (averages || origin.source == Source::Batch))
            }
            _ => true,
        }
    }

    pub fn of_decision(&mut self, step: StepId) -> Option<Origin> {
        let step = self.rank.with_subject(step);
        let (statement, at) = (
            self.rank.execution.statement(step),
            self.rank.execution.place(step),
        );
        let flow = &statement.flow;
        // What a function returns is tested at once.
        if self.shares(step, true) {
            return None;
        }
        let is_off = |path: &Path| {
            matches!(
                self.rank.tested(&at, &path.to_string())[..],
                [Value::None | Value::Bool(false) | Value::Int(0) | Value::Float(0)]
            )
        };
        let switches: Vec<&Path> = statement
            .tested
            .iter()
            .filter(|path| {
                flow.has_and && is_off(path) && !sources::names_the_rank(&path.to_string())
            })
            .collect();
        let is_setting = |path: &&Path| {
            !path.fields.is_empty()
                || self.ranks.iter().all(|rank| {
                    rank.tested(&at, &path.to_string()) == self.rank.tested(&at, &path.to_string())
                })
        };
        let switches: Vec<&Path> = switches.into_iter().filter(is_setting).collect();
        if !switches.is_empty() {
            // It cannot come out otherwise while such an operand stays off.
            return switches
                .into_iter()
                .map(|path| self.of_path(step, path, Aspect::Value))
                .collect::<Option<Vec<_>>>()?
                .pop();
        }
        self.as_seen(step, flow)
            .or_else(|| self.of_flow(step, flow, Aspect::Value))
    }

    /// An operand whose recorded values differ between the ranks.
    fn as_seen(&self, step: StepId, flow: &Flow) -> Option<Origin> {
        let at = self.rank.execution.place(step);
        let mut read = flow.values.iter().chain(&flow.measured);
        let path = read.find(|path| self.was_seen_to_differ(&at, path))?;
        // It may only be given to a function that shares it.
        (!self.shares(step, false)).then(|| self.here(step, Source::Differs(path.to_string())))
    }

    /// An integer that never changes is a rank's role, and no data.
    fn was_seen_to_differ(&self, at: &Line, path: &Path) -> bool {
        let own = self.rank.tested(at, &path.to_string());
        let is_data = own.iter().any(|value| matches!(value, Value::Float(_)))
            || (own.len() > 1
                && own
                    .iter()
                    .all(|value| matches!(value, Value::Int(_) | Value::Length(_))));
        is_data
            && self.ranks.iter().any(|rank| {
                rank.tested(at, &path.to_string())
                    .iter()
                    .zip(&own)
                    .any(|(a, b)| a != b)
            })
    }

    /// Whether a step made a collective that gives all ranks the same, other than for a wrapped model.
    fn shares(&self, step: StepId, itself: bool) -> bool {
        let (job, execution) = (self.rank.job, self.rank.execution);
        let mut calls = job
            .log(self.rank.trace)
            .into_iter()
            .flat_map(|log| execution.calls_within(log, step));
        calls.any(|id| {
            let call = job.trace(self.rank.trace).call(id);
            let (site, is_own) = (call.site(), execution.maker(id) == step);
            matches!(call.op(), Op::AllReduce | Op::Broadcast | Op::AllGather)
                && (is_own || !itself)
                && site.autograd_node.is_empty()
                && !(site.is_by_wrapper() || site.is_within(Role::DdpBufferSync))
        })
    }
}
