//! Follows a value back until it is shown to be each rank's own. What comes out of a collective is
//! agreed, and where neither is shown the answer is no.

use rustc_hash::FxHashSet;

use super::Rank;
use super::sources;
use super::stakes::{Stake, is_collective, ways, within};
use crate::evidence::chain::execution::{ROOT, StepId, ids};
use crate::evidence::chain::variables::Start;
use crate::model::{Line, LoaderPass, MarkKind, Op, Role, TraceId, Value};
use crate::syntax::{Field, Flow, InLine, Jump, Kind, Path, Statement, Strided, Write, WriteKind};

// Each variable that is followed costs a pass over the steps before it.
const MOST_STEPS_SCANNED: usize = 8_000_000;
const MOST_DEPTH: usize = 24;
const MOST_WRITES_FOLLOWED: usize = 3;
/// A library calls these with a batch.
const BATCH_TAKERS: [&str; 5] = [
    "compute_loss",
    "forward",
    "test_step",
    "training_step",
    "validation_step",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The variable of this name was seen to differ.
    Differs(String),
    Batch,
    Loss,
    Random,
    Clock,
    File,
    Machine,
    Signal,
    Exception,
    /// Every so many items of some data, from the rank's own number on.
    Shard,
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
    scanned: usize,
    depth: usize,
}

fn is_same_variable(a: &Path, b: &Path) -> bool {
    a == b
        || (!a.fields.is_empty() && a.fields.last() == b.fields.last())
        || (a.name == b.name && a.fields.starts_with(&b.fields) && a.name != "self")
}

fn is_constructor(callee: &str) -> bool {
    let name = callee.rsplit('.').next().unwrap_or(callee);
    name.starts_with(char::is_uppercase) && !name.ends_with("Tensor")
}

/// The part of a tuple that a statement gives to one of its targets.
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
        _ => Some(flow),
    }
}

impl<'a> Origins<'a> {
    pub fn new(rank: Rank<'a>, ranks: &'a [Rank<'a>]) -> Self {
        Self {
            rank,
            ranks,
            followed: FxHashSet::default(),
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
            Stake::Repeats(_) if statement.kind != Kind::Loop || !statement.writes.is_empty() => {
                self.of_flow(step, &statement.flow, Aspect::Length)
                    .or_else(|| self.of_iterator(step))
            }
            _ => self.of_decision(step),
        }
    }

    /// An iterator of the user's, such as a sampler or a generator, that decides when a loop ends.
    fn of_iterator(&mut self, header: StepId) -> Option<Origin> {
        let execution = self.rank.execution;
        let (statement, syntax) = (
            execution.statement(header),
            &execution.activation(header).syntax,
        );
        let leaves = |own: &Statement| matches!(own.jump, Some(Jump::Break | Jump::Return));
        if statement.calls(|name| ["zip", "islice"].contains(&name))
            || within(syntax, statement, statement.line..=statement.body_end).any(leaves)
        {
            return None;
        }
        let yields = |own: &Statement| own.returns && own.jump.is_none();
        execution.callees(header, header + 1).find_map(|first| {
            let name = &execution.function(first)?.name;
            let last = execution.onward(first).last()?;
            if name != "__iter__" && !statement.calls(|called| called == name) {
                None
            } else if yields(execution.statement(last)) {
                self.of_control(first, last, &yields)
            } else {
                self.of_result(first, None, Aspect::Length)
            }
        })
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
            Source::Exception => steps.len() > 1,
            Source::Batch | Source::Loss => {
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
                    .any(|site| site.is_by_wrapper());
                // A test may give all ranks the same data, but ranks that split a model always have the same loss.
                let splits = job.parallelism().layers[self.rank.trace].is_some();
                differ(members.unwrap_or_else(|| job.trace_ids().collect()))
                    || (!splits && (averages || origin.source == Source::Batch))
            }
            _ => true,
        }
    }

    pub fn of_decision(&mut self, step: StepId) -> Option<Origin> {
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
        let seen = flow
            .values
            .iter()
            .chain(&flow.measured)
            .find(|path| self.was_seen_to_differ(&at, path));
        match seen {
            Some(path) => Some(Origin {
                source: Source::Differs(path.to_string()),
                at: None,
                decided_at: None,
            }),
            None => self.of_flow(step, flow, Aspect::Value),
        }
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

    fn of_flow(&mut self, step: StepId, flow: &Flow, aspect: Aspect) -> Option<Origin> {
        let mut any = |paths: &[Path], aspect| {
            paths
                .iter()
                .find_map(|path| self.of_path(step, path, aspect))
        };
        match aspect {
            Aspect::Length | Aspect::Size => any(&flow.counts, Aspect::Value)
                .or_else(|| any(&flow.lengths, aspect))
                .or_else(|| self.of_selection(step, flow)),
            Aspect::Presence => match self.returned_by(step, flow) {
                Some(first) => self.of_result(first, None, aspect),
                None => None,
            },
            Aspect::Rank => any(&flow.values, aspect).or_else(|| {
                flow.callees
                    .iter()
                    .any(|callee| sources::names_the_rank(callee))
                    .then(|| self.here(step, Source::Rank))
            }),
            Aspect::Value => {
                if let Some(returned) = self.returned_by(step, flow) {
                    let (own, inner) = (
                        self.of_result(returned, None, aspect),
                        flow.callees.len() > 1,
                    );
                    return own.or_else(|| {
                        self.of_calls(step, flow)
                            .filter(|_| inner && !self.shares(step, false))
                    });
                }
                if flow
                    .callees
                    .first()
                    .is_some_and(|own| own.ends_with("DistributedSampler"))
                {
                    let is_read = self.rank.execution.statement(step).in_line == Some(InLine::Loop);
                    return is_read.then(|| self.here(step, Source::Batch));
                }
                // An object that was made from local data need not have a local attribute.
                if flow.callees.first().is_some_and(|own| is_constructor(own))
                    && !flow
                        .callees
                        .iter()
                        .any(|callee| sources::of_machine(callee).is_some())
                {
                    return None;
                }
                self.of_calls(step, flow)
                    .or_else(|| self.of_operands(step, flow))
            }
        }
    }

    fn of_operands(&mut self, step: StepId, flow: &Flow) -> Option<Origin> {
        let called = self.called_by(step, flow);
        // What is given to a function that shares it comes back agreed.
        if !called.is_empty() && self.shares(step, false) {
            return None;
        }
        let is_over_batches = self.rank.execution.statement(step).in_line == Some(InLine::Loop)
            && self.reads_own_batch(step) == Some(true);
        if is_over_batches {
            return Some(self.here(step, Source::Batch));
        }
        let read = [
            (&flow.values, Aspect::Value),
            (&flow.measured, Aspect::Length),
            (&flow.optional, Aspect::Presence),
        ];
        let mut paths = read
            .into_iter()
            .flat_map(|(paths, aspect)| paths.iter().map(move |path| (path, aspect)));
        paths
            .find_map(|(path, aspect)| self.of_path(step, path, aspect))
            .or_else(|| {
                called
                    .into_iter()
                    .find_map(|first| self.of_result(first, None, Aspect::Value))
            })
    }

    fn of_selection(&mut self, step: StepId, flow: &Flow) -> Option<Origin> {
        let execution = self.rank.execution;
        let made_by = |path: &Path| {
            execution
                .writes(step, path)
                .steps
                .first()
                .map(|&(write, _)| execution.statement(write))
        };
        if let Some(Strided {
            data,
            start,
            stride,
        }) = flow.strided.as_deref()
        {
            // Data that was cut or sized to fit divides among any number of ranks.
            let fits = |own: &Statement| {
                own.flow.divides
                    || own.kind == Kind::Branch
                    || stride.values.iter().any(|path| own.reads.contains(path))
                    || stride
                        .callees
                        .iter()
                        .any(|callee| own.flow.callees.contains(callee))
            };
            let is_fitted = stride.values.iter().any(|path| data.contains(path))
                || data
                    .iter()
                    .filter_map(made_by)
                    .any(|own| fits(own) || own.reads.iter().filter_map(made_by).any(fits));
            return self
                .of_flow(step, start, Aspect::Rank)
                .filter(|_| !is_fitted)
                .map(|_| self.here(step, Source::Shard));
        }
        let masks: Vec<&Path> = flow
            .indices
            .iter()
            .filter(|path| made_by(path).is_some_and(|own| own.flow.is_mask))
            .collect();
        masks
            .into_iter()
            .find_map(|mask| self.of_path(step, mask, Aspect::Value))
    }

    fn of_calls(&mut self, step: StepId, flow: &Flow) -> Option<Origin> {
        let has_generator = self
            .rank
            .execution
            .statement(step)
            .invocations
            .iter()
            .flat_map(|call| &call.arguments)
            .any(|own| own.keyword.as_deref() == Some("generator"));
        let source = flow.callees.iter().find_map(|callee| {
            let is_own_draw =
                sources::is_draw(callee) && !has_generator && self.draws_alone(step, callee, flow);
            sources::of_machine(callee).or(is_own_draw.then_some(Source::Random))
        });
        source.map(|source| self.here(step, source))
    }

    /// Whether the generator was never seeded, or was seeded by the rank.
    fn draws_alone(&mut self, step: StepId, callee: &str, flow: &Flow) -> bool {
        let execution = self.rank.execution;
        let Some(generator) = sources::generator_of(callee) else {
            let object = flow.values.iter().find(|path| {
                callee
                    .strip_prefix(&path.to_string())
                    .is_some_and(|rest| rest.starts_with('.'))
            });
            let made = object.and_then(|path| {
                execution
                    .writes(step, path)
                    .steps
                    .into_iter()
                    .find(|&(_, kind)| kind == WriteKind::Replaces)
            });
            return made.is_some_and(|(write, _)| {
                let own = &execution.statement(write).flow;
                let is_unseeded = execution
                    .statement(write)
                    .invocations
                    .iter()
                    .all(|call| call.arguments.is_empty());
                own.callees
                    .iter()
                    .any(|callee| sources::makes_generator(callee))
                    && (is_unseeded || self.of_flow(write, own, Aspect::Rank).is_some())
            });
        };
        let seeds = |&own: &StepId| {
            execution
                .statement(own)
                .flow
                .callees
                .iter()
                .any(|callee| sources::seeds(callee, generator))
        };
        // A helper of the user's may seed only some generators.
        let mut seedings = ids(ROOT + 1..step)
            .rev()
            .filter(seeds)
            .filter(|&own| execution.callees(own, own + 1).next().is_none());
        match self.may_scan(step).then(|| seedings.next()) {
            Some(Some(seeding)) => self
                .of_flow(seeding, &execution.statement(seeding).flow, Aspect::Rank)
                .is_some(),
            Some(None) => !self.may_be_seeded_unseen(),
            None => false,
        }
    }

    fn may_be_seeded_unseen(&self) -> bool {
        let sites = &self.rank.job.trace(self.rank.trace).stream.sites;
        sites.iter().any(|site| {
            site.is_within(Role::TransformersTrainer) || site.is_within(Role::Lightning)
        })
    }

    /// The first step of the function of the user's that a step called by a name.
    fn call_of(&self, step: StepId, callee: &str) -> Option<StepId> {
        let execution = self.rank.execution;
        let name = callee.rsplit('.').next()?;
        let is_called = |&first: &StepId| {
            execution.function(first).is_some_and(|own| {
                own.name == name
                    || (["forward", "__call__"].contains(&&*own.name)
                        && execution
                            .invocation(first)
                            .is_none_or(|call| call.function == name))
            })
        };
        execution.callees(step, step + 1).filter(is_called).last()
    }

    /// The first step of the function of the user's whose result is the value of an expression.
    pub fn returned_by(&self, step: StepId, flow: &Flow) -> Option<StepId> {
        self.call_of(step, flow.callees.first()?)
    }

    /// The first step of each function of the user's that an expression calls.
    pub fn called_by(&self, step: StepId, flow: &Flow) -> Vec<StepId> {
        crate::model::sorted(
            flow.callees
                .iter()
                .filter_map(|callee| self.call_of(step, callee)),
        )
    }

    /// What the function that began with `first` returned, or the part of it that a target takes.
    fn of_result(
        &mut self,
        first: StepId,
        target: Option<(&Statement, &Path)>,
        aspect: Aspect,
    ) -> Option<Origin> {
        let execution = self.rank.execution;
        let last = execution
            .onward(first)
            .filter(|&own| execution.statement(own).returns)
            .last()?;
        let flow = &execution.statement(last).flow;
        let flow = target.map_or(Some(flow), |(assignment, path)| {
            part_for(flow, assignment, path)
        })?;
        if self.shares(last, true) {
            return None;
        }
        let returns = |own: &Statement| {
            let is_plain = own.flow.values.is_empty() && own.flow.callees.is_empty();
            own.jump == Some(Jump::Return) && (aspect == Aspect::Value || is_plain)
        };
        self.of_flow(last, flow, aspect).or_else(|| {
            let after_sharing = execution
                .onward(first)
                .filter(|&own| self.shares(own, false))
                .last()
                .unwrap_or(first);
            self.of_control(after_sharing, last, &returns)
                .filter(|_| matches!(aspect, Aspect::Value | Aspect::Presence))
        })
    }

    /// A local decision, or an exception, on which it depends whether a wanted statement ran.
    fn of_control(
        &mut self,
        from: StepId,
        until: StepId,
        is_wanted: &dyn Fn(&Statement) -> bool,
    ) -> Option<Origin> {
        let execution = self.rank.execution;
        let mut seen = FxHashSet::default();
        for step in ids(from..until).rev() {
            let (statement, syntax) = (
                execution.statement(step),
                &execution.activation(step).syntax,
            );
            if !(statement.kind == Kind::Branch || statement.is_try)
                || !seen.insert(execution.place(step))
            {
                continue;
            }
            let lines = if statement.is_try {
                ways(statement)[1].clone()
            } else {
                statement.line..=statement.end
            };
            let mut handlers =
                within(syntax, statement, lines.clone()).filter(|own| own.kind == Kind::Except);
            let origin = match within(syntax, statement, lines).find(|own| is_wanted(own)) {
                Some(own) if statement.is_try => handlers
                    .any(|handler| {
                        handler.holds(own.line)
                            && !own.in_finally
                            && !handler
                                .reads
                                .iter()
                                .any(|name| name.name.ends_with("Iteration"))
                    })
                    .then(|| self.here(step, Source::Exception)),
                Some(_) => self.of_decision(step),
                None => None,
            };
            if let Some(origin) = origin {
                let at = execution.place(step);
                return Some(Origin {
                    at: origin.at.or(Some(at.clone())),
                    decided_at: Some(at),
                    ..origin
                });
            }
        }
        None
    }

    fn of_path(&mut self, reader: StepId, path: &Path, aspect: Aspect) -> Option<Origin> {
        if aspect == Aspect::Rank && sources::names_the_rank(&path.to_string()) {
            return Some(self.here(reader, Source::Rank));
        }
        if self.depth == MOST_DEPTH
            || !self.followed.insert((reader, path.clone(), aspect))
            || !self.may_scan(reader)
        {
            return None;
        }
        self.depth += 1;
        let property = match path.fields.last() {
            Some(Field::Attribute(name)) => self.property(reader, name),
            _ => None,
        };
        let origin = match property {
            Some(first) => self.of_result(first, None, aspect),
            None => self.follow(reader, path, aspect),
        };
        self.depth -= 1;
        origin
    }

    /// The first step of a function that ran under an attribute's name, without being called.
    fn property(&self, reader: StepId, name: &str) -> Option<StepId> {
        let execution = self.rank.execution;
        let is_it = |&first: &StepId| {
            execution
                .function(first)
                .is_some_and(|own| own.name == name)
        };
        let first = execution.callees(reader, reader + 1).find(is_it);
        first.filter(|_| !execution.statement(reader).calls(|called| called == name))
    }

    /// The last step that handed a variable to a collective, which changes it in place.
    fn last_shared(&self, from: StepId, reader: StepId, path: &Path) -> Option<StepId> {
        let execution = self.rank.execution;
        ids(from..reader).rev().find(|&step| {
            let statement = execution.statement(step);
            let is_in_place = statement
                .writes
                .iter()
                .all(|write| write.kind == WriteKind::CallsMethod)
                || statement.asynchronous_call(false).is_some();
            let is_given = |own: &Path| is_same_variable(path, own) || is_same_variable(own, path);
            is_in_place
                && statement
                    .reads
                    .iter()
                    .chain(&statement.receivers)
                    .any(is_given)
                && !execution.is_running(step, execution.at_start_of(reader))
                && self.shares(step, false)
        })
    }

    fn follow(&mut self, reader: StepId, path: &Path, aspect: Aspect) -> Option<Origin> {
        let execution = self.rank.execution;
        let writes = execution.writes(reader, path);
        let earliest = match (writes.start, writes.steps.last()) {
            (Start::Replaced, Some(&(step, _))) => step,
            (Start::Passed(step), _) => execution.activation(step).steps.start,
            _ => ROOT + 1,
        };
        let shared = self
            .last_shared(earliest, reader, path)
            .filter(|_| aspect == Aspect::Value);
        let recent = writes
            .steps
            .iter()
            .filter(|&&(step, _)| Some(step) > shared);
        let mut lines = FxHashSet::default();
        for &(step, kind) in recent
            .filter(|&&(step, _)| lines.insert(execution.place(step)))
            .take(MOST_WRITES_FOLLOWED)
        {
            if let Some(origin) = self.of_write(step, kind, path, aspect) {
                return Some(origin);
            }
        }
        if aspect == Aspect::Rank && writes.start == Start::Replaced {
            return None;
        }
        let changes = |own: &Statement| {
            let is_change = |write: &Write| match (aspect, write.kind) {
                (Aspect::Length | Aspect::Size, WriteKind::Replaces) => {
                    !write.path.fields.is_empty()
                        && write.path.name == path.name
                        && write.path.fields.len() > path.fields.len()
                }
                (Aspect::Length | Aspect::Size, _) => {
                    is_same_variable(path, &write.path)
                        && own.calls(|name| {
                            ["append", "add", "extend", "pop", "setdefault", "update"]
                                .contains(&name)
                        })
                }
                (_, WriteKind::CallsMethod) => {
                    *path == write.path
                        && own.calls(|name| ["append", "add", "set", "fill_"].contains(&name))
                }
                _ => is_same_variable(path, &write.path),
            };
            own.writes.iter().any(is_change)
        };
        // The decision around a write comes just before it.
        let guard = execution
            .onward(execution.activation(earliest).steps.start)
            .take_while(|&own| own < earliest)
            .filter(|&own| {
                execution
                    .statement(own)
                    .holds(execution.steps[earliest].line)
                    && execution.statement(own).kind != Kind::Loop
            })
            .last();
        let is_agreed = writes
            .steps
            .first()
            .is_some_and(|&(step, _)| self.shares(step, false));
        let from = shared
            .or(guard.filter(|_| writes.start == Start::Replaced))
            .unwrap_or(earliest);
        let is_local_name = path.fields.is_empty()
            && execution
                .activation(reader)
                .syntax
                .owner(&path.name, execution.statement(reader).scope)
                .is_some();
        let scope = execution.statement(reader).scope;
        let decided = (!matches!(aspect, Aspect::Rank | Aspect::Presence) && !is_agreed)
            .then(|| {
                self.of_control(from, reader, &|own| {
                    changes(own) && (!is_local_name || own.scope == scope)
                })
            })
            .flatten();
        decided.or_else(|| match writes.start {
            _ if shared.is_some() || is_agreed => None,
            Start::Passed(step) => self.of_parameter(step, path, aspect),
            _ => self
                .of_signal(reader, path)
                .filter(|_| !matches!(aspect, Aspect::Rank | Aspect::Presence)),
        })
    }

    fn of_write(
        &mut self,
        step: StepId,
        kind: WriteKind,
        path: &Path,
        aspect: Aspect,
    ) -> Option<Origin> {
        let (execution, statement) = (self.rank.execution, self.rank.execution.statement(step));
        if kind == WriteKind::CallsMethod {
            // A method of the user's makes writes of its own, and a library's says nothing of an attribute.
            let fills = statement.calls(|name| {
                [
                    "append", "add", "add_", "extend", "update", "copy_", "fill_",
                ]
                .contains(&name)
            });
            let is_of_it = statement.writes.iter().any(|write| write.path == *path)
                && execution.callees(step, step + 1).next().is_none();
            let is_filled = fills && is_of_it && matches!(aspect, Aspect::Value | Aspect::Size);
            let filling = statement
                .invocations
                .iter()
                .filter(|call| is_filled && call.receiver.as_ref() == Some(path));
            return filling
                .flat_map(|call| &call.arguments)
                .find_map(|own| self.of_flow(step, &own.flow, aspect))
                .filter(|_| !self.shares(step, false));
        }
        if let Some(first) = self
            .returned_by(step, &statement.flow)
            .filter(|_| statement.kind != Kind::Loop)
        {
            let own = self.of_result(first, Some((statement, path)), aspect);
            return own.or_else(|| {
                self.as_loss(step, path, aspect)
                    .filter(|_| !self.shares(step, false))
            });
        }
        if self.shares(step, false) {
            return None;
        }
        if statement.kind == Kind::Loop || statement.calls(|name| name == "next") {
            // The first target of `enumerate` is a counter.
            let is_counter = statement.calls(|name| name == "enumerate")
                && statement
                    .writes
                    .last()
                    .is_some_and(|write| write.path == *path)
                && statement.writes.len() > 1;
            let is_zipped =
                statement.calls(|name| name == "zip") && statement.calls(|name| name == "range");
            // A loader whose batches are tested for `None` may hand out none.
            let is_whole_batch = aspect == Aspect::Presence && statement.kind == Kind::Loop;
            if is_counter
                || !(aspect == Aspect::Value || is_whole_batch)
                || (is_zipped
                    && statement
                        .writes
                        .last()
                        .is_some_and(|write| write.path == *path))
                || statement
                    .flow
                    .callees
                    .first()
                    .is_some_and(|own| own.ends_with("range"))
            {
                return None;
            }
            if let Some(is_sharded) = self.reads_own_batch(step) {
                return is_sharded.then(|| self.here(step, Source::Batch));
            }
        }
        let flow = part_for(&statement.flow, statement, path)?;
        self.of_flow(step, flow, aspect)
            .or_else(|| self.as_loss(step, path, aspect))
    }

    /// It is what the next backward pass starts from.
    fn as_loss(&self, step: StepId, path: &Path, aspect: Aspect) -> Option<Origin> {
        let (execution, log) = (self.rank.execution, self.rank.job.log(self.rank.trace)?);
        let mut passes = log.marks.iter_enumerated().filter(|(id, mark)| {
            matches!(mark.kind, MarkKind::Backward(_))
                && execution.marked[*id] >= execution.steps[step].end
        });
        let backward = execution.marked[passes.next().filter(|_| aspect == Aspect::Value)?.0];
        let statement = execution.statement(backward);
        let mut read = statement.reads.iter().chain(
            statement
                .receivers
                .iter()
                .filter(|_| statement.reads.is_empty()),
        );
        let is_root = read.any(|own| own == path)
            && execution
                .writes(backward, path)
                .steps
                .iter()
                .any(|&(own, _)| own == step);
        is_root.then(|| self.here(step, Source::Loss))
    }

    /// Whether the ranks got different batches from the loader that a step read, if it read one.
    fn reads_own_batch(&self, step: StepId) -> Option<bool> {
        let (job, execution) = (self.rank.job, self.rank.execution);
        let passes = |trace: TraceId| job.log(trace).into_iter().flat_map(|log| &log.passes);
        let log = job.log(self.rank.trace)?;
        let mut marks = log.marks.iter_enumerated().filter(|(id, mark)| {
            mark.kind == MarkKind::Batch
                && (step..execution.steps[step].end).contains(&execution.marked[*id])
        });
        let sites = &job.trace(self.rank.trace).stream.sites;
        let line = sites[marks.next()?.1.site].user_frame();
        let index = log
            .passes
            .iter()
            .position(|pass| sites[pass.site].user_frame() == line)
            .unwrap_or(0);
        let own = log.passes.get(index)?;
        let differs = |other: &LoaderPass| {
            other.indices.first() != own.indices.first()
                || other.first_batches.first() != own.first_batches.first()
        };
        Some(
            self.ranks
                .iter()
                .filter_map(|rank| passes(rank.trace).nth(index))
                .any(differs),
        )
    }

    fn of_parameter(&mut self, step: StepId, path: &Path, aspect: Aspect) -> Option<Origin> {
        let execution = self.rank.execution;
        let (caller, function) = (execution.activation(step).caller, execution.function(step)?);
        match execution.argument(step, &path.name) {
            Some(argument) if argument.path.is_some() => {
                self.of_path(caller, argument.path.as_ref()?, aspect)
            }
            Some(argument) if aspect == Aspect::Size || !self.shares(caller, true) => {
                self.of_flow(caller, &argument.flow, aspect)
            }
            Some(_) => None,
            None => {
                let index = function
                    .parameters
                    .iter()
                    .position(|name| *name == path.name)?;
                let is_batch = BATCH_TAKERS.contains(&&*function.name)
                    && index == 1 + usize::from(function.name == "compute_loss");
                let is_own = || self.reads_own_batch(caller) == Some(true);
                (aspect == Aspect::Value && is_batch && is_own())
                    .then(|| self.here(execution.activation(step).steps.start, Source::Batch))
            }
        }
    }

    /// A handler of a signal changes it.
    fn of_signal(&self, reader: StepId, path: &Path) -> Option<Origin> {
        let execution = self.rank.execution;
        let is_it = |own: &Path| {
            own == path
                || (matches!(path.fields.last(), Some(Field::Attribute(_)))
                    && own.fields.last() == path.fields.last())
        };
        let step = ids(ROOT + 1..reader).find(|&step| {
            let (statement, syntax) = (
                execution.statement(step),
                &execution.activation(step).syntax,
            );
            let Some(handler) = statement
                .invocations
                .iter()
                .find(|call| call.function == "signal")
                .and_then(|call| call.arguments.get(1))
            else {
                return false;
            };
            let name = handler
                .path
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default();
            let is_in_handler = |own: &&Statement| {
                own.scope.is_some_and(|scope| {
                    name.rsplit('.').next() == Some(&syntax.scopes[scope].name)
                })
            };
            let mut written = syntax
                .statements_in(1..=u32::MAX)
                .iter()
                .filter(is_in_handler)
                .flat_map(|own| &own.writes);
            statement.receivers.iter().any(is_it) || written.any(|write| is_it(&write.path))
        });
        step.map(|step| self.here(step, Source::Signal))
    }
}
