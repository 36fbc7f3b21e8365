//! NCCL reported an error of the network itself.

use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::{NetworkError, NetworkErrorKind, sorted};
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "network-fault",
    title: "NCCL reported an error of the network itself",
    meaning: "A transfer ran out of retries, an adapter reported an error, or a host could not be \
        reached. A connection that was only closed or refused does not count, since any peer that \
        dies causes that.",
    remedies: &[FIX, NO_WAY],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "first see that the processes on these hosts had not died just before, which gives the \
        same error; if not, check their adapters and links with `ibstat` and `dmesg`, and run \
        nccl-tests between them",
    example: "",
};

const NO_WAY: Remedy = Remedy {
    heading: "No connection could be made",
    help: "set NCCL_SOCKET_IFNAME to an interface on which all the hosts reach each other, and \
        see that no firewall blocks it",
    example: "",
};

const MOST_NAMED: usize = 3;

pub struct NetworkFault<'a> {
    errors: &'a [NetworkError],
    /// The one peer that all the errors which name any are about.
    common_peer: Option<&'a NetworkError>,
}

pub fn check<'a>(job: &'a AlignedJob, symptom: &Symptom) -> Option<NetworkFault<'a>> {
    let errors = &job.facts.network_errors;
    let mut with_peer = errors.iter().filter(|error| !error.peer_address.is_empty());
    let common_peer = with_peer
        .next()
        .filter(|first| with_peer.all(|other| other.peer_address == first.peer_address));
    matches!(symptom.kind, Kind::Network).then_some(NetworkFault {
        errors,
        common_peer,
    })
}

impl Describe for NetworkFault<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let reporters = sorted(
            self.errors
                .iter()
                .map(|error| error.host.as_str())
                .filter(|host| !host.is_empty()),
        );
        let on = if reporters.is_empty() {
            String::new()
        } else {
            format!(" on {}", listed(&reporters, MOST_NAMED))
        };
        let (summary, suspect_hosts) = match self.common_peer {
            Some(NetworkError {
                peer_address,
                peer_host,
                ..
            }) => {
                let name = if peer_host.is_empty() {
                    String::new()
                } else {
                    format!(" ({peer_host})")
                };
                (
                    format!("NCCL{on} could not reach {peer_address}{name}"),
                    vec![&peer_host[..], peer_address],
                )
            }
            None => (
                format!("NCCL{on} reported errors of the network"),
                reporters,
            ),
        };
        let is_there = |host: &str| !host.is_empty() && suspect_hosts.contains(&host);
        let is_set_up = self
            .errors
            .iter()
            .all(|error| error.kind == NetworkErrorKind::SetUp);
        // A failed transfer does not show which end is at fault, or whether either is.
        let with_link_errors = self
            .errors
            .iter()
            .filter(|error| error.kind == NetworkErrorKind::Link);
        let details = vec![sides::reason(
            &self.common_peer.unwrap_or(&self.errors[0]).text,
        )];
        Draft {
            suspects: job.ranks(
                job.trace_ids()
                    .filter(|&trace| is_there(&job.trace(trace).identity.host)),
            ),
            hosts_to_drain: with_link_errors.map(|error| error.host.clone()).collect(),
            details,
            ..Draft::error(summary, if is_set_up { &NO_WAY } else { &FIX })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    const RETRIES: &str = "\
        b:7:8 [0] NCCL INFO Bootstrap : Using eth0:192.0.2.2<0>\n\
        b:7:8 [0] NCCL INFO comm 0x1 rank 1 nranks 2 cudaDev 0 - Init COMPLETE\n\
        a:5:6 [0] ib.cc:9 NCCL WARN NET/IB : Got completion from peer 192.0.2.2<4> with error 12\n";

    #[test]
    fn the_ranks_on_the_host_that_could_not_be_reached_are_suspects() {
        Scenario::of_log(RETRIES)
            .suspects(&PAGE, &[1])
            .says("NCCL on a could not reach 192.0.2.2 (b)");
    }

    #[test]
    fn a_peer_that_died_explains_the_error() {
        let died =
            "mpirun noticed that process rank 1 with PID 7 on node b exited on signal 9 (Killed).";
        let report = Scenario::of_log(&format!("{RETRIES}{died}")).report();
        assert!(
            report
                .findings
                .iter()
                .all(|finding| finding.kind != PAGE.kind)
        );
    }
}
