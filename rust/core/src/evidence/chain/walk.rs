//! Turns the decisions that a comparison shows into links, nearest to the symptom first.

use super::comparison::{Comparison, Match, Pair, SIDES, Side, SplitId};
use super::control::{Divergence, Fork};
use super::data::{DataWalk, Source};
use super::exceptions::Thrown;
use super::execution::{ROOT, StepId, ids};
use super::habits::goes_round;
use super::link::{Action, Link, LinkKind, Way};
use super::peers::{self, Run};
use crate::evidence::SharedHistory;
use crate::evidence::baseline::Baseline;
use crate::model::{CallRef, InTrace, OUTSIDE, Point};
use crate::syntax::{InLine, Kind};

pub struct Walk<'w, 'a> {
    history: &'w SharedHistory<'a>,
    comparison: &'w Comparison<'a>,
    /// All the ranks of each side.
    sides: [&'w [Point]; 2],
    pub links: Vec<Link>,
    /// The first of the user's decisions that both sides came to.
    decision: Option<Pair>,
}

impl<'w, 'a> Walk<'w, 'a> {
    pub fn new(
        history: &'w SharedHistory<'a>,
        comparison: &'w Comparison<'a>,
        sides: [&'w [Point]; 2],
    ) -> Self {
        Self {
            history,
            comparison,
            sides,
            links: Vec::new(),
            decision: None,
        }
    }

    /// For each side, whether it made the first of the user's decisions as it always had.
    pub fn baselines(&self) -> Option<[Baseline; 2]> {
        let pair = self.decision?;
        Some(SIDES.map(|side| self.comparison.baseline(side, pair[side])))
    }

    /// Follows the sides' divergence, or else what their common statement reads.
    pub fn follow(&mut self, divergence: Option<&Divergence>) {
        let comparison = self.comparison;
        let held_up = SIDES.into_iter().find_map(|side| {
            let step = comparison.executions[side]
                .last_raised(comparison.since[side], comparison.until[side])?;
            Some((
                side,
                self.thrown(side, step)
                    .filter(|thrown| thrown.clean_up.is_some())?,
            ))
        });
        match (held_up, divergence) {
            (Some((side, thrown)), _) => self.exception(side, &thrown),
            (None, Some(divergence)) => match divergence.fork {
                Fork::After(split) => self.after(split, divergence),
                Fork::Within(pair) => match self.raised_on_one_side(pair) {
                    Some(side) => self.jumped(side, pair[side]),
                    None => self.within(pair, divergence),
                },
            },
            (None, None) => self.at_one_call(),
        }
        if let (Some(first), Some(divergence)) = (self.links.first_mut(), divergence) {
            first.effect = first
                .carrier
                .is_none()
                .then(|| comparison.effect(divergence));
        }
    }

    /// Follows whatever kept the other side from a step, or from doing the same in it.
    pub fn behind_step(&mut self, side: Side, step: StepId) {
        let comparison = self.comparison;
        if let Match::Apart(split) = comparison.matches[side][step] {
            match comparison.exit(split, 1 - side) {
                Some(exit) => self.jumped(1 - side, exit),
                None => self.split(split),
            }
        } else if let Some(pair) = comparison
            .pair_of(side, step)
            .filter(|pair| pair[0] != ROOT)
        {
            self.data(DataWalk::new(comparison, pair).behind_library(pair));
        }
    }

    fn raised_on_one_side(&self, pair: Pair) -> Option<Side> {
        let raised = SIDES.map(|side| self.comparison.raised(side, pair[side]).is_some());
        SIDES
            .into_iter()
            .find(|&side| raised[side] && !raised[1 - side])
    }

    fn jumped(&mut self, side: Side, exit: StepId) {
        match self.thrown(side, exit) {
            Some(thrown) => self.exception(side, &thrown),
            None => self.why_it_ran(side, exit),
        }
    }

    fn at_one_call(&mut self) {
        let are_calls = self
            .comparison
            .points
            .iter()
            .all(|point| point.call().is_some());
        if let Some(pair) = self.comparison.common_step().filter(|_| are_calls) {
            self.data(DataWalk::new(self.comparison, pair).behind_arguments(pair));
        }
    }

    fn after(&mut self, split: SplitId, divergence: &Divergence) {
        let comparison = self.comparison;
        let made_call_first = |side: Side, exit: StepId| {
            divergence.calls[side]
                .first()
                .is_some_and(|call| comparison.executions[side].maker(call.call) <= exit)
        };
        let exit = SIDES.into_iter().find_map(|side| {
            Some((
                side,
                comparison
                    .exit(split, side)
                    .filter(|&exit| !made_call_first(side, exit))?,
            ))
        });
        match exit {
            Some((side, exit)) => self.jumped(side, exit),
            None => self.split(split),
        }
    }

    fn thrown(&self, side: Side, step: StepId) -> Option<Thrown> {
        let Comparison {
            executions,
            logs,
            until,
            ..
        } = self.comparison;
        executions[side].thrown(logs[side], step, until[side])
    }

    fn exception(&mut self, side: Side, thrown: &Thrown) {
        let (execution, name) = (self.comparison.executions[side], &thrown.name);
        let link = |step, kind, action| {
            let runs = self.runs(side, step);
            let alike = runs.iter().filter(|run| run.next_line == runs[0].next_line);
            Link {
                ways: vec![Way::new(alike.map(|run| run.trace).collect(), action)],
                ..Link::new(execution.place(step), kind)
            }
        };
        let from = execution.steps[thrown.raised_at].line;
        let action = Action::Raised {
            name: name.clone(),
            message: thrown.message.clone(),
        };
        let mut raised = link(thrown.raised_at, LinkKind::Raised, action);
        let pair = self.comparison.pair_of(side, thrown.raised_at);
        if let Some(pair) = pair {
            raised.values = self.link(pair, LinkKind::Raised).values;
        }
        let links = match (thrown.clean_up, thrown.handler) {
            // That is how a program ends, and the question is why it got there.
            _ if name == "SystemExit" && pair.is_none() => vec![],
            (Some(step), _) => vec![
                raised,
                link(
                    step,
                    LinkKind::CleanUp,
                    Action::CleanedUpAfter(name.clone()),
                ),
            ],
            (None, Some(step)) => vec![
                link(
                    step,
                    LinkKind::Caught,
                    Action::Caught {
                        name: name.clone(),
                        from,
                    },
                ),
                raised,
            ],
            (None, None) => vec![raised],
        };
        self.links.extend(links);
        self.why_it_ran(side, thrown.raised_at);
    }

    /// For a step at which one side jumped or raised.
    fn why_it_ran(&mut self, side: Side, step: StepId) {
        let (comparison, execution) = (self.comparison, self.comparison.executions[side]);
        match comparison.matches[side][step] {
            Match::Apart(split) => {
                let guard = execution.statement(step).guard;
                let earlier = execution
                    .onward(execution.activation(step).steps.start)
                    .take_while(|&earlier| earlier < step);
                let guard = earlier
                    .filter(|&earlier| Some(execution.steps[earlier].line) == guard)
                    .last();
                if let Some(guard) =
                    guard.filter(|&guard| comparison.matches[side][guard] == Match::Apart(split))
                {
                    self.links.push(self.lone_branch(side, guard));
                }
                self.split(split);
            }
            _ => {
                if let Some(pair) = comparison.pair_of(side, step) {
                    self.decision.get_or_insert(pair);
                    self.data(DataWalk::new(comparison, pair).behind_decision(pair));
                }
            }
        }
    }

    fn split(&mut self, split: SplitId) {
        let pair = self.comparison.splits[split].at;
        if let Some(link) = self.link_of_split(split) {
            self.links.push(link);
            self.decision.get_or_insert(pair);
            self.data(DataWalk::new(self.comparison, pair).behind_decision(pair));
        }
    }

    /// Both sides ran the same statement, and only one made the call.
    fn within(&mut self, pair: Pair, divergence: &Divergence) {
        let (comparison, alike) = (
            self.comparison,
            self.comparison.count_alike(&divergence.calls),
        );
        let calls = SIDES.map(|side| divergence.calls[side].get(alike).copied());
        let in_line = comparison.executions[0]
            .statement(pair[0])
            .in_line
            .filter(|_| !comparison.tested_alike(pair));
        if let Some(hook) = SIDES
            .into_iter()
            .find_map(|side| self.hook(side, calls[side]?))
            .filter(|_| in_line.is_none())
        {
            return self.links.push(hook);
        }
        let kind = match in_line {
            Some(InLine::Choice) => LinkKind::WithinLine,
            Some(InLine::Loop) => LinkKind::Loop,
            None => LinkKind::Library,
        };
        let ways = SIDES.map(|side| self.way_of_side(side, Action::Called(calls[side])));
        self.links.push(Link {
            ways: ways.into(),
            ..self.link(pair, kind)
        });
        let mut data = DataWalk::new(comparison, pair);
        if in_line.is_some() {
            self.decision.get_or_insert(pair);
            self.data(data.behind_decision(pair));
        } else {
            self.data(data.behind_library(pair));
        }
    }

    /// If a call was made in a function that a library called, and that the other side never
    /// entered.
    fn hook(&self, side: Side, call: CallRef) -> Option<Link> {
        let (comparison, execution) = (self.comparison, self.comparison.executions[side]);
        let maker = execution.maker(call.call);
        let outermost = execution
            .outward(maker)
            .take_while(|&step| comparison.pair_of(side, step).is_none())
            .last()?;
        let (entry, other) = (
            execution.place(execution.activation(outermost).steps.start),
            comparison.executions[1 - side],
        );
        if ids(ROOT + 1..other.end.next).any(|step| other.is_at(step, &entry)) {
            return None;
        }
        let name = execution
            .function(outermost)
            .map_or("the function", |function| &function.name);
        let ways = vec![
            self.way_of_side(side, Action::Entered(name.into())),
            self.way_of_side(1 - side, Action::DidNotEnter(name.into())),
        ];
        Some(Link {
            ways,
            ..Link::new(execution.place(outermost), LinkKind::Hook)
        })
    }

    fn data(&mut self, trail: Vec<Source>) {
        for source in trail {
            let (link, carrier) = match source {
                Source::Decided(split, carrier) => {
                    self.decision
                        .get_or_insert(self.comparison.splits[split].at);
                    (self.link_of_split(split), carrier)
                }
                Source::Chosen(pair, carrier) => {
                    (Some(self.link(pair, LinkKind::WithinLine)), carrier)
                }
                Source::Written(pair, carrier) => {
                    (Some(self.link(pair, LinkKind::Assignment)), carrier)
                }
                Source::Lost => {
                    self.links
                        .last_mut()
                        .into_iter()
                        .for_each(|last| last.record_ends = true);
                    continue;
                }
            };
            let is_new = |link: &Link| self.links.iter().all(|known| known.at != link.at);
            self.links.extend(link.filter(is_new).map(|link| Link {
                carrier: Some(carrier),
                ..link
            }));
        }
    }

    /// `None` where the sides parted at a statement that decides nothing, as they seem to in
    /// compiled code.
    fn link_of_split(&self, split: SplitId) -> Option<Link> {
        let (comparison, split) = (self.comparison, &self.comparison.splits[split]);
        let (pair, statement) = (split.at, comparison.executions[0].statement(split.at[0]));
        let raised = |side: Side| {
            let Thrown { name, message, .. } = self.thrown(side, pair[side])?;
            Some(self.way_of_side(side, Action::Raised { name, message }))
        };
        let (kind, ways) = match (split.is_within_step, statement.kind, statement.in_line) {
            (true, _, Some(InLine::Choice)) => (LinkKind::WithinLine, Vec::new()),
            (true, _, Some(InLine::Loop)) => (LinkKind::Loop, Vec::new()),
            (true, _, None) => {
                let side = SIDES
                    .into_iter()
                    .find(|&side| !split.alone[side].is_empty())?;
                let (execution, first) = (comparison.executions[side], split.alone[side].start);
                let name = execution.function(first)?.name.clone();
                let ways = vec![
                    self.way_of_side(side, Action::Entered(name.clone())),
                    self.way_of_side(1 - side, Action::DidNotEnter(name)),
                ];
                return Some(Link {
                    ways,
                    ..Link::new(execution.place(first), LinkKind::Hook)
                });
            }
            _ if raised(0).is_some() != raised(1).is_some() => (
                LinkKind::Raised,
                SIDES.into_iter().filter_map(raised).collect(),
            ),
            (_, Kind::Loop, _) => (LinkKind::Loop, self.ways_from(pair)),
            (_, Kind::Branch | Kind::Unknown | Kind::Except, _) => {
                (LinkKind::Branch, self.ways_from(pair))
            }
            _ => return None,
        };
        Some(Link {
            ways,
            ..self.link(pair, kind)
        })
    }

    fn runs(&self, side: Side, step: StepId) -> Vec<Run<'a>> {
        peers::runs(self.history, self.comparison, side, step, self.sides[side])
    }

    fn link(&self, pair: Pair, kind: LinkKind) -> Link {
        let (place, runs) = (
            self.comparison.executions[0].place(pair[0]),
            SIDES.map(|side| self.runs(side, pair[side])),
        );
        Link {
            values: peers::values(&place, &runs, self.comparison.is_with_own_past()),
            ..Link::new(place, kind)
        }
    }

    fn lone_branch(&self, side: Side, step: StepId) -> Link {
        let (place, runs) = (
            self.comparison.executions[side].place(step),
            self.runs(side, step),
        );
        let ways = vec![self.way_from(side, step, &runs)];
        Link {
            ways,
            values: peers::values(&place, &[runs, Vec::new()], false),
            ..Link::new(place, LinkKind::LoneBranch)
        }
    }

    fn way_of_side(&self, side: Side, action: Action) -> Way {
        let traces = self.sides[side].iter().map(InTrace::trace).collect();
        Way {
            is_past: side == 1 && self.comparison.is_with_own_past(),
            ..Way::new(traces, action)
        }
    }

    /// A rank may have gone the other side's way, where the decision is an early one.
    fn ways_from(&self, pair: Pair) -> Vec<Way> {
        let runs = SIDES.map(|side| self.runs(side, pair[side]));
        let way = |side: Side| {
            let others = runs[1 - side]
                .iter()
                .skip(1)
                .filter(|run| run.next_line == runs[side][0].next_line);
            let mut way = self.way_from(side, pair[side], &runs[side]);
            way.traces.extend(others.map(|run| run.trace));
            way
        };
        SIDES.map(way).into()
    }

    fn way_from(&self, side: Side, step: StepId, runs: &[Run]) -> Way {
        let execution = self.comparison.executions[side];
        let (statement, to) = (
            execution.statement(step),
            runs[0].next_line.filter(|&line| line != OUTSIDE),
        );
        let has_body = statement.body_end > statement.last_line;
        let action = match statement.kind {
            Kind::Loop if goes_round(execution, step) => Action::WentRoundAgain,
            Kind::Loop => Action::LeftTheLoop,
            Kind::Branch if has_body => {
                Action::Found(to.is_some_and(|line| statement.body_holds(line)))
            }
            _ => Action::Went,
        };
        let traces = runs
            .iter()
            .filter(|run| run.next_line == runs[0].next_line)
            .map(|run| run.trace)
            .collect();
        Way {
            traces,
            to,
            ..self.way_of_side(side, action)
        }
    }
}
