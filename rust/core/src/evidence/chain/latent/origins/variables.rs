//! Follows a variable back to what wrote it, and to the decisions around those writes.

use rustc_hash::FxHashSet;

use super::{Aspect, Origin, Origins, Source, is_same_variable, part_for};
use crate::evidence::chain::execution::{ROOT, StepId, ids};
use crate::evidence::chain::latent::sources;
use crate::evidence::chain::latent::stakes::{ways, within};
use crate::evidence::chain::variables::Start;
use crate::model::{LoaderPass, MarkKind, TraceId};
use crate::syntax::{Field, Kind, Path, Statement, Write, WriteKind};

const MOST_DEPTH: usize = 24;

const MOST_WRITES_FOLLOWED: usize = 3;

impl Origins<'_> {
    /// A local decision, or an exception, on which it depends whether a wanted statement ran.
    pub(super) fn of_control(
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
                || !seen.insert(std::ptr::from_ref(statement))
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

    pub(super) fn of_path(
        &mut self,
        reader: StepId,
        path: &Path,
        aspect: Aspect,
    ) -> Option<Origin> {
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

    /// A tensor is padded where a branch would replace it, after the ranks have exchanged something.
    fn is_resized_after_sharing(&self, from: StepId, reader: StepId, path: &Path) -> bool {
        let execution = self.rank.execution;
        let own_steps = execution.onward(execution.activation(reader).steps.start);
        let since = own_steps
            .take_while(|&step| step < reader)
            .skip_while(|&step| !self.shares(step, false));
        since.filter(|&step| step >= from).any(|step| {
            let statement = execution.statement(step);
            let mut lines = within(
                &execution.activation(step).syntax,
                statement,
                statement.line..=statement.end,
            );
            statement.kind == Kind::Branch
                && lines.any(|own| own.writes.iter().any(|write| write.path == *path))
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
        if aspect == Aspect::Size && self.is_resized_after_sharing(earliest, reader, path) {
            return None;
        }
        if aspect == Aspect::Length
            && let Some(origin) = self.of_keys(&writes)
        {
            return Some(origin);
        }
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
            let is_of_length = aspect == Aspect::Length && statement.calls(|name| name == "extend");
            let is_filled = fills
                && is_of_it
                && (is_of_length || matches!(aspect, Aspect::Value | Aspect::Size));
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
            let generator = execution
                .callees(step, step + 1)
                .find(|&first| self.yield_in(first).is_some());
            // The targets of a loop over a generator of the user's are what that yields.
            if let Some(first) = generator
                && !statement.calls(|name| ["enumerate", "zip"].contains(&name))
                && let Some(origin) = self.of_result(first, Some((statement, path)), aspect)
            {
                return Some(origin);
            }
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
        // Beside the loss there may be a scale, which is a setting or is worked out with no call.
        let is_loss = statement.reads.len() <= 1
            || (statement.reads[0] == *path
                && execution
                    .earlier_runs(backward)
                    .next()
                    .is_some_and(|before| before < step)
                && !execution.statement(step).flow.callees.is_empty());
        let is_root = is_loss
            && read.any(|own| own == path)
            && execution
                .writes(backward, path)
                .steps
                .iter()
                .any(|&(own, _)| own == step);
        is_root.then(|| self.here(step, Source::Loss))
    }

    /// Whether the ranks got different batches from the loader that a step read, if it read one.
    pub(super) fn reads_own_batch(&self, step: StepId) -> Option<bool> {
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

    /// A handler of a signal changes it.
    fn of_signal(&self, reader: StepId, path: &Path) -> Option<Origin> {
        let execution = self.rank.execution;
        let is_it = |own: &Path| {
            own == path
                || (matches!(path.fields.last(), Some(Field::Attribute(_)))
                    && own.fields.last() == path.fields.last())
        };
        let mut earlier = self
            .signal_calls
            .iter()
            .copied()
            .take_while(|&step| step < reader);
        let step = earlier.find(|&step| {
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
