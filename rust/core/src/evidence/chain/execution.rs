//! One rank's run through the user's code, as a tree: an activation of a function has steps, one
//! for each statement that ran, and a step has the activations that it called.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use index_vec::{IndexVec, index_vec};

use crate::model::{CallId, Edge, EdgeId, Event, EventLog, Line, MarkId, OUTSIDE, Text};
use crate::syntax::{Kind, Statement, Syntax};

// These bound the work on a long record, of which the start and the end are kept.
const FIRST_EVENTS: usize = 300_000;
const LAST_EVENTS: usize = 2_000_000;
const MOST_DEPTH: usize = 200;

index_vec::define_index_type! {
    /// Steps are numbered as they began, so all that a step called comes right after it.
    pub struct StepId = u32;
}
index_vec::define_index_type! {
    struct ActivationId = u32;
}

/// Stands for whatever called the user's outermost code.
pub const ROOT: StepId = StepId::from_usize_unchecked(0);

pub struct Step {
    activation: ActivationId,
    /// The first line of its statement.
    pub line: u32,
    /// That statement's index in its file, since every search looks it up.
    statement: u32,
    /// The event that began it.
    pub position: usize,
    /// The first step that is no part of it.
    pub end: StepId,
    /// Where an exception of the rank's own reached it.
    pub raised: Option<usize>,
    /// A `with` runs twice, and this is the time at its end.
    pub leaves_with: bool,
}

/// One call of a function. A generator has one for each time that it resumes.
pub struct Activation {
    pub file: Text,
    pub syntax: Arc<Syntax>,
    pub caller: StepId,
    pub steps: Range<StepId>,
}

/// A moment of an execution.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub position: usize,
    /// The innermost step that was running.
    pub running: StepId,
    /// The first step that had not begun.
    pub next: StepId,
}

pub struct Execution {
    pub steps: IndexVec<StepId, Step>,
    activations: IndexVec<ActivationId, Activation>,
    /// The step that made each call.
    makers: IndexVec<CallId, StepId>,
    /// The step that was running at each mark.
    pub marked: IndexVec<MarkId, StepId>,
    /// Where the start breaks off, if what followed it is missing.
    pub gap: Option<Moment>,
    pub end: Moment,
}

impl Execution {
    pub fn new(log: &EventLog, syntax_of: impl Fn(&Text) -> Arc<Syntax>) -> Self {
        let syntax: IndexVec<EdgeId, _> = log
            .edges
            .iter()
            .map(|edge| syntax_of(&edge.from.file))
            .collect();
        let mut builder = Builder::new(log);
        let dropped = FIRST_EVENTS..log.events.len().saturating_sub(LAST_EVENTS);
        for (position, &event) in log.events.iter().enumerate() {
            match event {
                _ if dropped.contains(&position) => builder.break_off(position),
                Event::Gap => builder.break_off(position),
                Event::Edge(id) => builder.moved(position, &log.edges[id], &syntax[id]),
                Event::Call(call) => builder.execution.makers[call] = builder.running(),
                Event::Mark(mark) => builder.execution.marked[mark] = builder.running(),
                Event::Exception(id) if !log.exceptions[id].communication => {
                    builder.raised(position, &log.exceptions[id].at);
                }
                _ => {}
            }
        }
        builder.finish(log.events.len())
    }

    pub fn activation(&self, step: StepId) -> &Activation {
        &self.activations[self.steps[step].activation]
    }

    pub fn statement(&self, step: StepId) -> &Statement {
        let syntax = &self.activation(step).syntax;
        syntax
            .statement_at(self.steps[step].statement as usize)
            .unwrap_or(&UNKNOWN)
    }

    pub fn place(&self, step: StepId) -> Line {
        Line {
            file: self.activation(step).file.clone(),
            line: self.steps[step].line,
        }
    }

    pub fn is_at(&self, step: StepId, place: &Line) -> bool {
        self.steps[step].line == place.line && self.activation(step).file == place.file
    }

    /// The next step of the same activation.
    pub fn after(&self, step: StepId) -> Option<StepId> {
        Some(self.steps[step].end).filter(|&next| next < self.activation(step).steps.end)
    }

    /// A step, and the later ones of its activation.
    pub fn onward(&self, step: StepId) -> impl Iterator<Item = StepId> {
        std::iter::successors(Some(step), |&step| self.after(step))
    }

    /// The first step of each activation that a step called, from the one that begins at `from`.
    pub fn callees(&self, step: StepId, from: StepId) -> impl Iterator<Item = StepId> {
        let within = move |first: StepId| Some(first).filter(|&first| first < self.steps[step].end);
        std::iter::successors(within(from), move |&first| {
            within(self.activation(first).steps.end)
        })
    }

    /// A step, and those that called it, without the root.
    pub fn outward(&self, step: StepId) -> impl Iterator<Item = StepId> {
        std::iter::successors(Some(step), |&step| Some(self.activation(step).caller))
            .take_while(|&step| step != ROOT)
    }

    /// The headers of the `with` blocks that a step is in, innermost first.
    pub fn enclosing_withs(&self, step: StepId) -> Vec<StepId> {
        let earlier = self
            .onward(self.activation(step).steps.start)
            .take_while(|&own| own < step);
        let is_around = |&own: &StepId| {
            let statement = self.statement(own);
            statement.kind == Kind::With
                && !self.steps[own].leaves_with
                && statement.body_holds(self.steps[step].line)
        };
        let latest: std::collections::BTreeMap<u32, StepId> = earlier
            .filter(is_around)
            .map(|own| (self.steps[own].line, own))
            .collect();
        latest.into_values().rev().collect()
    }

    /// The header that began the turn of the innermost loop that a step is in.
    pub fn turn_of(&self, step: StepId) -> Option<StepId> {
        let own = self.steps[step].line;
        let line = *self
            .statement(step)
            .loops
            .iter()
            .rfind(|&&line| line != own)?;
        let earlier = self
            .onward(self.activation(step).steps.start)
            .take_while(|&other| other < step);
        earlier
            .filter(|&other| self.steps[other].line == line)
            .last()
    }

    /// The earlier steps at the same statement, latest first.
    pub fn earlier_runs(&self, step: StepId) -> impl Iterator<Item = StepId> {
        let (place, leaves_with) = (self.place(step), self.steps[step].leaves_with);
        ids(ROOT + 1..step).rev().filter(move |&earlier| {
            self.is_at(earlier, &place) && self.steps[earlier].leaves_with == leaves_with
        })
    }

    pub fn maker(&self, call: CallId) -> StepId {
        self.makers[call]
    }

    pub fn at_call(&self, log: &EventLog, call: CallId) -> Moment {
        let position = log.position(call);
        let next = self
            .steps
            .raw
            .partition_point(|step| step.position <= position);
        Moment {
            position,
            running: self.makers[call],
            next: StepId::new(next),
        }
    }

    pub fn at_start_of(&self, step: StepId) -> Moment {
        Moment {
            position: self.steps[step].position,
            running: step,
            next: step + 1,
        }
    }

    pub fn is_running(&self, step: StepId, at: Moment) -> bool {
        (step..self.steps[step].end).contains(&at.running)
    }

    /// The calls that were made from the start of a step to its end.
    pub fn calls_within(&self, log: &EventLog, step: StepId) -> impl Iterator<Item = CallId> {
        let start = self.steps[step].position;
        let first = log
            .call_positions
            .raw
            .partition_point(|&position| (position as usize) < start);
        let within = step..self.steps[step].end;
        (first..self.makers.len())
            .map(CallId::new)
            .take_while(move |&call| within.contains(&self.makers[call]))
    }
}

pub fn ids(range: Range<StepId>) -> impl DoubleEndedIterator<Item = StepId> {
    (range.start.index()..range.end.index()).map(StepId::new)
}

static UNKNOWN: LazyLock<Statement> = LazyLock::new(|| Statement {
    kind: Kind::Unknown,
    ..Statement::default()
});

fn statement(syntax: &Syntax, line: u32) -> &Statement {
    syntax.statement(line).unwrap_or(&UNKNOWN)
}

fn first_line(syntax: &Syntax, line: u32) -> u32 {
    syntax
        .statement(line)
        .map_or(line, |statement| statement.line)
}

struct Builder {
    execution: Execution,
    /// The running step of each activation, outermost first.
    stack: Vec<StepId>,
}

impl Builder {
    fn new(log: &EventLog) -> Self {
        let start = Moment {
            position: 0,
            running: ROOT,
            next: ROOT + 1,
        };
        let root = Step {
            activation: ActivationId::new(0),
            line: OUTSIDE,
            statement: 0,
            position: 0,
            end: ROOT,
            raised: None,
            leaves_with: false,
        };
        let outside = Activation {
            file: "".into(),
            syntax: Arc::default(),
            caller: ROOT,
            steps: ROOT..ROOT,
        };
        let execution = Execution {
            steps: index_vec![root],
            activations: index_vec![outside],
            makers: index_vec![ROOT; log.call_positions.len()],
            marked: index_vec![ROOT; log.marks.len()],
            gap: None,
            end: start,
        };
        Self {
            execution,
            stack: Vec::new(),
        }
    }

    fn running(&self) -> StepId {
        self.stack.last().copied().unwrap_or(ROOT)
    }

    fn now(&self, position: usize) -> Moment {
        Moment {
            position,
            running: self.running(),
            next: self.execution.steps.next_idx(),
        }
    }

    fn finish(mut self, position: usize) -> Execution {
        self.execution.end = self.now(position);
        self.return_to(0);
        self.execution.steps[ROOT].end = self.execution.end.next;
        self.execution
    }

    fn break_off(&mut self, position: usize) {
        self.execution.gap = self.execution.gap.or(Some(self.now(position)));
        self.return_to(0);
    }

    /// Ends the activations that are deeper.
    fn return_to(&mut self, depth: usize) {
        let Execution {
            steps, activations, ..
        } = &mut self.execution;
        for step in self.stack.drain(depth..) {
            steps[step].end = steps.next_idx();
            activations[steps[step].activation].steps.end = steps.next_idx();
        }
    }

    fn moved(&mut self, position: usize, edge: &Edge, syntax: &Arc<Syntax>) {
        let (file, from, to) = (
            &edge.from.file,
            first_line(syntax, edge.from.line),
            first_line(syntax, edge.to),
        );
        if from == OUTSIDE {
            return self.enter(position, file, syntax, to);
        }
        let place = edge.from.with_number(from);
        // Where moves were left out, the function is known though the line is not.
        let scope = statement(syntax, from).scope;
        let in_function = |&step: &StepId| {
            self.execution.activation(step).file == *file
                && self.execution.statement(step).scope == scope
        };
        let at_line = self
            .stack
            .iter()
            .rposition(|&step| self.execution.is_at(step, &place));
        match at_line.or_else(|| self.stack.iter().rposition(in_function)) {
            Some(depth) => self.return_to(depth + 1),
            None => self.enter(position, file, syntax, from),
        }
        self.go_to(position, from);
        if to == OUTSIDE {
            self.return_to(self.stack.len() - 1);
        } else {
            self.go_to(position, to);
        }
    }

    fn enter(&mut self, position: usize, file: &Text, syntax: &Arc<Syntax>, line: u32) {
        self.return_to(self.stack.len().min(MOST_DEPTH));
        let first = self.execution.steps.next_idx();
        let activation = Activation {
            file: file.clone(),
            syntax: syntax.clone(),
            caller: self.running(),
            steps: first..first,
        };
        let activation = self.execution.activations.push(activation);
        self.begin(activation, line, position, false);
    }

    fn go_to(&mut self, position: usize, line: u32) {
        let (last, next) = (self.running(), self.execution.steps.next_idx());
        let Step {
            activation,
            line: from,
            ..
        } = self.execution.steps[last];
        if from == line {
            return;
        }
        let target = statement(&self.execution.activations[activation].syntax, line);
        let leaves_with = target.kind == Kind::With && target.body_holds(from);
        self.execution.steps[last].end = next;
        self.stack.pop();
        self.begin(activation, line, position, leaves_with);
    }

    fn begin(&mut self, activation: ActivationId, line: u32, position: usize, leaves_with: bool) {
        let step = Step {
            activation,
            line,
            statement: self.execution.activations[activation].syntax.index_of(line) as u32,
            position,
            end: self.execution.steps.next_idx(),
            raised: None,
            leaves_with,
        };
        self.stack.push(self.execution.steps.push(step));
    }

    fn raised(&mut self, position: usize, at: &Line) {
        let execution = &mut self.execution;
        let holds = |&&step: &&StepId| {
            let activation = execution.activation(step);
            activation.file == at.file
                && execution.steps[step].line == first_line(&activation.syntax, at.line)
        };
        if let Some(&step) = self.stack.iter().rfind(holds) {
            execution.steps[step].raised = Some(position);
        }
    }
}
