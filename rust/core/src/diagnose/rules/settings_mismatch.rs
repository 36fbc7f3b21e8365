//! Ranks that train one model step it with different settings.

use std::collections::BTreeMap;

use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::chain::Updated;
use crate::evidence::parallelism::Parallelism;
use crate::evidence::{AlignedJob, largest_first, replicas};
use crate::model::{Fingerprint, Holders, Round, TensorRole, TraceId, When, sorted};
use crate::report::Severity;
use crate::thresholds::CHECKS_FOR_A_HABIT;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "settings-mismatch",
    title: "Ranks that train one model have different optimizer settings",
    meaning: "Each shard of the model is then trained in another way, and no replica shows it. It \
        is an error for the shards of a DTensor, and otherwise a warning. Stages of a pipeline may \
        have settings of their own, so there it is raised only for one that began equal.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "work the setting out from values that all ranks share: step the scheduler equally often \
        on each, and all-reduce any metric before a setting depends on it",
    example: "
         from torch.distributed.fsdp import fully_shard
         model = fully_shard(Net())
         optimizer = sgd(model)
         schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
         for step in range(4):
             sum(model(x)).backward()
             optimizer.step()
        -    if rank == 0:
        +    if step < 2:
                 schedule.step()
    ",
};

pub struct SettingsMismatch<'a> {
    name: &'a str,
    rounds: Vec<(TraceId, &'a Round)>,
}

/// For each optimizer that trains the shared model, its rounds by the number of its step.
fn optimizers(job: &AlignedJob, trace: TraceId) -> Vec<BTreeMap<u32, &Round>> {
    let mut all: BTreeMap<u32, BTreeMap<u32, &Round>> = BTreeMap::new();
    for round in replicas::rounds(job, trace)
        .iter()
        .filter(|round| round.when == When::Step)
    {
        if let Some(optimizer) = round.optimizer {
            all.entry(optimizer)
                .or_default()
                .insert(round.number, round);
        }
    }
    let is_shared = |rounds: &BTreeMap<u32, &Round>| {
        let tensors = rounds.values().take(1).flat_map(|round| &round.tensors);
        tensors.filter(|own| own.role.is_stepped()).any(|own| {
            matches!(own.holders, Holders::Declared(_) | Holders::Sharded)
                || own.role == TensorRole::Loose
        })
    };
    let mut all: Vec<_> = all
        .into_values()
        .filter(|rounds| rounds.len() >= CHECKS_FOR_A_HABIT)
        .collect();
    // Beside such an optimizer, one with only plain parameters trains something of the rank's own.
    if all.iter().any(is_shared) {
        all.retain(is_shared);
    }
    all
}

/// It steps replicas, which have not drifted, and either weights of the rank's own or only its share
/// of the replicas. Those may have a rate of their own.
fn has_parts_of_its_own(round: &Round) -> bool {
    let stepped = || {
        round
            .tensors
            .iter()
            .filter(|own| own.role == TensorRole::Stepped)
    };
    let is_replica = |own: &Fingerprint| matches!(own.holders, Holders::Declared(_));
    let leaves_replicas = round
        .tensors
        .iter()
        .any(|own| own.role == TensorRole::Unstepped && is_replica(own));
    stepped().any(is_replica)
        && (leaves_replicas
            || stepped().any(|own| matches!(own.holders, Holders::Unknown | Holders::Excluded)))
}

fn first_among<'a>(
    job: &'a AlignedJob,
    peers: &[TraceId],
    must_begin_equal: bool,
) -> Option<SettingsMismatch<'a>> {
    let all: Vec<_> = peers
        .iter()
        .map(|&trace| (trace, optimizers(job, trace)))
        .collect();
    let (_, of_first) = all
        .first()
        .filter(|(_, first)| all.iter().all(|(_, own)| own.len() == first.len()))?;
    let mut found = Vec::new();
    for (index, numbered) in of_first.iter().enumerate() {
        let at = |number| -> Vec<(TraceId, &Round)> {
            all.iter()
                .filter_map(|(trace, own)| Some((*trace, *own[index].get(number)?)))
                .collect()
        };
        let values = |rounds: &[(TraceId, &'a Round)], name| {
            sorted(rounds.iter().filter_map(|(_, round)| round.setting(name)))
        };
        let start = at(numbered.keys().next()?);
        let must_begin_equal = must_begin_equal || has_parts_of_its_own(start[0].1);
        for (number, round) in numbered {
            let rounds = at(number);
            let differs = |name: &&'a str| {
                // A warm-up from zero hides that two stages have rates of their own.
                let began_equal = matches!(values(&start, name)[..], [only] if only != "0");
                values(&rounds, name).len() > 1 && (began_equal || !must_begin_equal)
            };
            if let Some(name) = round.settings.iter().map(|(name, _)| &**name).find(differs) {
                found.push(SettingsMismatch { name, rounds });
                break;
            }
        }
    }
    found.into_iter().min_by_key(|found| found.rounds[0].1.step)
}

pub fn check(job: &AlignedJob) -> Option<SettingsMismatch<'_>> {
    let peers = job.parallelism();
    let among = |peers, must_begin_equal| {
        Parallelism::sets(peers)
            .iter()
            .find_map(|set| first_among(job, set, must_begin_equal))
    };
    among(&peers.stage, false).or_else(|| among(&peers.model, true))
}

impl Describe for SettingsMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let (name, round) = (self.name, self.rounds[0].1);
        let mut by_value: BTreeMap<&str, Vec<TraceId>> = BTreeMap::new();
        for &(trace, own) in &self.rounds {
            if let Some(value) = own.setting(name) {
                by_value.entry(value).or_default().push(trace);
            }
        }
        let blame = Blame::by_majority(&largest_first(sorted(by_value.values().cloned())));
        let events = |trace| {
            let steps = job
                .log(trace)
                .map(crate::model::EventLog::step_positions)
                .unwrap_or_default();
            0..steps.get(&round.step).copied().unwrap_or(0)
        };
        let mut causes = causes::of_update(job, &blame, events, Updated::Settings);
        causes.extend(causes::of_lines([&round.filled_at]));
        let what = match name
            .strip_prefix("lr")
            .filter(|rest| rest.is_empty() || rest.starts_with(' '))
        {
            Some(rest) => format!("learning rates{rest}"),
            None => format!("values of {name}"),
        };
        let is_sharded = round
            .tensors
            .iter()
            .any(|own| own.role.is_stepped() && own.holders == Holders::Sharded);
        let is_one_stage = self.rounds.iter().all(|&(trace, _)| {
            job.parallelism().stage[trace] == job.parallelism().stage[self.rounds[0].0]
        });
        let severity = if is_sharded && is_one_stage {
            Severity::Error
        } else {
            Severity::Warning
        };
        let summary = format!(
            "ranks that train one model have different {what} in step {}",
            round.step
        );
        let side = |(value, traces): (&&str, &Vec<TraceId>)| {
            sides::without_location(job.ranks(traces), format!("had {name} = {value}"))
        };
        Draft {
            step: Some(round.step),
            sides: by_value.iter().map(side).collect(),
            causes,
            ..Draft::new(severity, summary, &FIX).blaming(job, &blame)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn only_ranks_that_reduce_together_must_agree() {
        let job = |call: &str| {
            let round = |step, rate| {
                format!(
                    "backward(ddp=false) {call} backward_end \
                     weights(step={step},holders=sharded,lr={rate}) step"
                )
            };
            Scenario::new(&[1, 1, 2].map(|rate| {
                format!(
                    "{} {} {} finished",
                    round(0, 1),
                    round(1, 1),
                    round(2, rate)
                )
            }))
        };
        job("all_reduce(size=100)").blames(&PAGE, &[2]);
        job("barrier").is_ok_without(&PAGE);
    }
}
