//! A buffer differs between ranks that train one model on different data.

use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{self, Updated};
use crate::evidence::drift::parted_at;
use crate::evidence::replicas::{self, Check, Scope, Series};
use crate::model::{Size, TensorRole, TraceId, When};
use crate::report::Severity;
use crate::wording::phrases::{listed, ranks};
use crate::wording::{Page, Remedy, numbers};

pub const PAGE: Page = Page {
    kind: "buffer-drift",
    title: "A buffer differs between ranks that train one model",
    meaning: "Nothing reduces a buffer. FSDP leaves each rank its own, and DDP overwrites all with \
        those of its first rank, which discards what the others added. This is a warning if the \
        buffer is blank on some ranks only, or if your forward pass computes with it. Statistics of \
        batch normalization, counters and caches get a note.",
    remedies: &[UPDATED, FILLED, STATISTICS],
};

const UPDATED: Remedy = Remedy {
    heading: "Each rank updates it",
    help: "all-reduce what the update is computed from, so that every rank makes the same update",
    example: "
         class Centred(nn.Linear):
             def forward(self, x):
                 mean = x.mean(0)
        +        dist.all_reduce(mean)
                 self.centre.lerp_(mean, 0.1)
                 return super().forward(x - self.centre)
         net = Centred(8, 1)
         net.register_buffer('centre', torch.zeros(8))
         model = DDP(net)
         optimizer = sgd(model)
         for step in range(4):
             model(x + rank).sum().backward()
             optimizer.step()
    ",
};

const FILLED: Remedy = Remedy {
    heading: "It differed from the start",
    help: "compute it alike on every rank, or broadcast it. `to_empty` leaves a buffer blank, and \
        a state dict does not fill one that has `persistent=False`",
    example: "",
};

const STATISTICS: Remedy = Remedy {
    heading: "It may be meant",
    help: "a checkpoint keeps one rank's copy. If it should cover all ranks' data, all-reduce it; \
        for batch normalization, `SyncBatchNorm` does",
    example: "",
};

/// Each costs a pass over a rank's lines.
const MOST_NAMES_LOOKED_UP: usize = 16;

pub struct BufferDrift<'a> {
    check: Check<'a>,
    names: Vec<&'a str>,
    is_constant: bool,
    is_overwritten: bool,
    /// The ranks on which it is zero or infinite, if it is not on all.
    blank: Vec<TraceId>,
    severity: Severity,
}

fn own_name(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

fn parted<'a>(job: &AlignedJob, Series { scope, checks }: &Series<'a>) -> Option<BufferDrift<'a>> {
    let (first, peers) = (&checks[0], job.parallelism());
    let trace = first.0[0].trace;
    let check = match scope {
        // The broadcast brings them together again, by discarding all updates but one.
        Scope::Declared(_) => checks
            .iter()
            .filter(|check| check.is_apart())
            .nth(1)
            .and(checks.iter().find(|check| check.is_apart()))?,
        Scope::DataParallel(_) => &checks[parted_at(checks)?],
        _ => return None,
    };
    let last = &checks[checks.len() - 1];
    let is_constant = checks.len() > 1
        && first
            .0
            .iter()
            .zip(&last.0)
            .all(|(then, now)| then.tensor.weights.hash() == now.tensor.weights.hash())
        && first.is_apart();
    let is_blank = |own: &&replicas::Replica| {
        own.tensor.weights.norm() == 0.0 || own.tensor.size == Size::Infinite
    };
    let mut blank: Vec<_> = check
        .0
        .iter()
        .filter(is_blank)
        .map(|own| own.trace)
        .collect();
    if !is_constant || blank.len() == check.0.len() || check.tensor().elements == 1 {
        blank.clear();
    }
    let may_matter = match first.tensor().role {
        TensorRole::Buffer => true,
        TensorRole::UnsavedBuffer => is_constant,
        TensorRole::Counter => return None,
        _ => false,
    };
    // An expert's tables are its own.
    let may_matter = may_matter && !(is_constant && peers.routes[trace]);
    Some(BufferDrift {
        names: vec![&first.tensor().name],
        check: check.clone(),
        is_overwritten: checks
            .iter()
            .skip_while(|check| !check.is_apart())
            .any(|check| !check.is_apart())
            && matches!(scope, Scope::Declared(_)),
        severity: if may_matter {
            Severity::Warning
        } else {
            Severity::Note
        },
        is_constant,
        blank,
    })
}

pub fn check(job: &AlignedJob) -> Option<BufferDrift<'_>> {
    let series = replicas::series(job);
    let buffers = series
        .iter()
        .filter(|series| series.checks[0].tensor().role.is_buffer());
    let mut kinds: Vec<BufferDrift> = Vec::new();
    for found in buffers.filter_map(|series| parted(job, series)) {
        match kinds
            .iter_mut()
            .find(|known| own_name(known.names[0]) == own_name(found.names[0]))
        {
            Some(known) => known.names.extend(found.names),
            None => kinds.push(found),
        }
    }
    kinds.sort_by_key(|found| found.severity);
    kinds.truncate(MOST_NAMES_LOOKED_UP);
    for found in kinds
        .iter_mut()
        .filter(|found| found.severity == Severity::Warning && found.blank.is_empty())
    {
        if !chain::feeds_forward_pass(job, found.check.0[0].trace, own_name(found.names[0])) {
            found.severity = Severity::Note;
        }
    }
    kinds.into_iter().min_by_key(|found| found.severity)
}

impl Describe for BufferDrift<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let (round, names) = (self.check.round(), listed(&self.names, 3));
        let (when, remedy) = match (self.severity, self.is_constant) {
            (Severity::Note, _) => (format!("in step {}", round.step), &STATISTICS),
            (_, true) => ("from the start".into(), &FILLED),
            (_, false) if round.when == When::Forward => (numbers::moment(round), &UPDATED),
            (_, false) => (format!("in step {}", round.step), &UPDATED),
        };
        let versions = self.check.versions();
        let mut blame = Blame::tie(versions[1..].concat(), versions[0].clone());
        let mut details = Vec::new();
        if !self.blank.is_empty() {
            details.push(format!("it is blank on {}", ranks(job, &self.blank)));
            let rest = self
                .check
                .traces()
                .into_iter()
                .filter(|trace| !self.blank.contains(trace))
                .collect();
            blame = Blame::against(self.blank, rest);
        }
        if self.is_overwritten {
            details.push("DDP then overwrites it with its first rank's copy, so the other ranks' updates are lost".into());
        }
        let update = Updated::Buffer(own_name(self.names[0]));
        let mut causes = causes::of_update(
            job,
            &blame,
            |trace| self.check.events_since(job, trace, None),
            update,
        );
        causes.extend(causes::of_lines([&self.check.tensor().made_at]));
        Draft {
            step: Some(round.step),
            details,
            causes,
            ..Draft::new(
                self.severity,
                format!(
                    "{} between the ranks {when}",
                    if self.names.len() == 1 {
                        format!("the buffer {names} differs")
                    } else {
                        format!("the buffers {names} differ")
                    }
                ),
                remedy,
            )
            .blaming(job, &blame)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Status;
    use crate::testing::Scenario;

    #[test]
    fn a_buffer_that_is_blank_on_one_rank_is_a_warning_and_statistics_are_a_note() {
        let job = |role: &str, values: [u32; 3]| {
            let round = |step, value| format!("weights(step={step},role={role},hash={value}) step");
            Scenario::new(
                &values.map(|value| format!("{} {} finished", round(0, value), round(1, value))),
            )
        };
        job("buffer", [0, 0, 5])
            .blames(&PAGE, &[0, 1])
            .advises(&FILLED);
        job("statistic", [3, 4, 5])
            .finds(&PAGE)
            .rated(Severity::Note, Status::Ok);
        job("buffer", [5, 5, 5]).is_ok_without(&PAGE);
    }
}
