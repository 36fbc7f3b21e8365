//! A whole host stopped taking part.

use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::TraceId;
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "host-lost",
    title: "A whole host stopped taking part",
    meaning: "The scheduler says that a node failed, or its `tracediff run` and its ranks all fell \
        silent. The errors of ranks on other hosts only follow from that.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "nothing here points at the program: see in the scheduler's log and in `dmesg` what \
        happened to the host, and run again without it",
    example: "",
};

const MOST_HOSTS: usize = 4;

pub struct HostLost<'a> {
    hosts: &'a [String],
    traces: Vec<TraceId>,
}

pub fn check<'a>(job: &'a AlignedJob, symptom: &Symptom) -> Option<HostLost<'a>> {
    let hosts = &job.facts.lost_hosts;
    let is_there = |&trace: &TraceId| match &job.trace(trace).identity {
        identity if identity.launch.is_empty() => hosts.contains(&identity.host),
        identity => job.facts.lost_launches.contains(&identity.launch),
    };
    matches!(symptom.kind, Kind::HostLost).then(|| HostLost {
        hosts,
        traces: job.trace_ids().filter(is_there).collect(),
    })
}

impl Describe for HostLost<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let summary = match self.hosts {
            [] => "a host of the job failed, and the log does not say which".into(),
            hosts => format!("the job lost {}", listed(hosts, MOST_HOSTS)),
        };
        Draft {
            culprits: job.ranks(self.traces),
            hosts_to_drain: self.hosts.to_vec(),
            ..Draft::error(summary, &FIX)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn the_host_that_reports_is_not_the_one_that_failed() {
        let cancelled =
            "*** JOB 1 ON node1 CANCELLED AT 2026-06-22T17:02:09 DUE TO NODE FAILURE ***\n";
        Scenario::of_log(cancelled)
            .suspects(&PAGE, &[])
            .says("a host of the job failed, and the log does not say which");
        Scenario::of_log(&format!("srun: error: Node failure on node2\n{cancelled}"))
            .suspects(&PAGE, &[])
            .says("the job lost node2");
    }
}
