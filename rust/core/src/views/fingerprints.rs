//! The table of the fingerprints of weights.

use super::columns::{Column, Table, category, column, int};
use crate::evidence::{AlignedJob, replicas};
use crate::model::{Fingerprint, Holders, Round, Size, Summary, When};

pub fn table(job: &AlignedJob) -> Table {
    let mut rows = Vec::new();
    for trace in job.trace_ids() {
        let rounds = replicas::rounds(job, trace).iter();
        for round in rounds.filter(|round| round.when != When::Forward) {
            rows.extend(
                round
                    .tensors
                    .iter()
                    .filter(|own| !own.role.is_buffer())
                    .map(|own| (job.rank(trace), round, own)),
            );
        }
    }
    let replicas = |holders| match holders {
        Holders::Declared(replicas) => i64::try_from(replicas).ok(),
        _ => None,
    };
    let power = |size| match size {
        Size::PowerOfTwo(power) => Some(power),
        _ => None,
    };
    let is_finite = |size| (size != Size::Unknown).then(|| power(size).is_some());
    vec![
        ("rank", int(&rows, |(rank, ..)| Some(*rank))),
        ("step", int(&rows, |(_, round, _)| Some(round.step))),
        ("optimizer", int(&rows, |(_, round, _)| round.optimizer)),
        ("parameter", category(&rows, |(.., own)| &own.name)),
        ("replicas", int(&rows, |(.., own)| replicas(own.holders))),
        (
            "weights_hash",
            int(&rows, |(.., own)| {
                Some(own.hashes.map_or(own.weights.hash(), |old| old.0))
            }),
        ),
        ("gradient_hash", int(&rows, |(.., own)| gradient_hash(own))),
        ("power_of_two", int(&rows, |(.., own)| power(own.size))),
        (
            "finite",
            column(Column::Bool, &rows, |(.., own)| is_finite(own.size)),
        ),
        (
            "learning_rate",
            category(&rows, |(_, round, _)| first_rate(round)),
        ),
    ]
}

fn first_rate(round: &Round) -> &str {
    let mut settings = round.settings.iter();
    let rate = settings.find(|(name, _)| name.split(' ').next() == Some("lr"));
    rate.map_or("", |(_, value)| value)
}

fn gradient_hash(own: &Fingerprint) -> Option<u32> {
    let of_summary = || {
        own.gradient
            .filter(Summary::is_known)
            .map(|summary| summary.hash())
    };
    own.hashes.map_or_else(of_summary, |old| old.1)
}
