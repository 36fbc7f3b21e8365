//! A finding, restated by what its culprit did otherwise than its counterparts.

use crate::diagnose::{Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::counterparts::{Change, Deviation};
use crate::model::{known, sorted, traces};
use crate::report::Collective;
use crate::wording::phrases::ranks;
use crate::wording::{calls, control_flow, sides};

const MOST_OTHER_SIDES: usize = 3;

impl Draft {
    /// A recording's own chain tells more, so there it only settles a tie.
    pub fn with_deviations(self, job: &AlignedJob, deviations: &[Deviation]) -> Self {
        let Some(
            first @ Deviation {
                change, own, usual, ..
            },
        ) = deviations.first()
        else {
            return self;
        };
        let culprits = job.ranks(traces(deviations.iter().map(|deviation| deviation.own)));
        let is_told = *change == Change::Altered && self.culprits == culprits;
        if is_told || (job.log(own).is_some() && !self.culprits.is_empty()) {
            return self;
        }
        let who = crate::wording::phrases::named(&culprits);
        let op = |call| job.call(call).op().name();
        let summary = match change {
            Change::Skipped => format!("{who} skipped a call of {}", op(*usual)),
            Change::Added => format!("{who} made an extra call of {}", op(*own)),
            Change::Reordered => {
                let (early, late) = (op(*own), op(*usual));
                format!("{who} issued {early} before {late}, unlike its counterparts")
            }
            Change::Altered => {
                let op = op(*own);
                format!("{who} passed another tensor to {op} than its counterparts")
            }
        };
        // Each witness has a peer of its own.
        let usual_text = if job.call(*usual).is_transfer() {
            op(*usual).into()
        } else {
            calls::text(job, *usual)
        };
        let instead = if *change == Change::Skipped {
            "went on to"
        } else {
            "issued"
        };
        let mut all_sides = vec![
            sides::side(
                job,
                &[*own],
                format!("{instead} {}", calls::text(job, *own)),
            ),
            crate::report::Side {
                ranks: job.ranks(&first.witnesses),
                ..sides::side(
                    job,
                    &[*usual],
                    format!("at the same point issued {usual_text}"),
                )
            },
        ];
        // Where the hang is at the deviation itself, the first two sides have told it.
        let is_told = self.collective == collective(job, first) && !job.call(*usual).is_transfer();
        let hung = self
            .sides
            .into_iter()
            .take(MOST_OTHER_SIDES)
            .filter(|_| !is_told);
        all_sides.extend(hung.map(|side| crate::report::Side {
            text: format!("then: {}", side.text),
            ..side
        }));
        let places = if *change == Change::Skipped {
            [*usual, *own]
        } else {
            [*own, *usual]
        };
        let has_chain = causes::chain(&self.causes).next().is_some();
        Self {
            summary,
            remedy: if has_chain || *change == Change::Altered {
                self.remedy
            } else {
                &control_flow::UNLIKE_COUNTERPARTS
            },
            culprits,
            suspects: Vec::new(),
            collective: collective(job, first),
            causes: if has_chain {
                self.causes
            } else {
                places
                    .iter()
                    .flat_map(|&call| causes::of_innermost(job, &[call]))
                    .collect()
            },
            sides: all_sides,
            details: vec![format!(
                "{} do the same work as {who}",
                ranks(job, &first.witnesses)
            )]
            .into_iter()
            .filter(|_| first.witnesses.len() > 1)
            .collect(),
            ..self
        }
    }
}

/// The call that was due, on the culprit's own group.
fn collective(job: &AlignedJob, deviation: &Deviation) -> Option<Collective> {
    if deviation.change == Change::Added {
        return calls::collective(job, deviation.own);
    }
    let (group, due) = (
        &job.alignment.groups[deviation.group],
        job.call(deviation.usual),
    );
    Some(Collective {
        group: group.name.clone(),
        ranks: sorted(group.ranks.iter()),
        seq: known(due.seq),
        backend_seq: known(due.backend_seq),
        op: due.op().name(),
        title: calls::title(group),
    })
}
