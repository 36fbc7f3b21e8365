//! Stalls and stops that no rank is to blame for.

use super::standing::Standing;
use super::words::location;
use super::{Case, Verdict, causes};
use crate::align::Point;
use crate::model::{Source, named};
use crate::report::{Finding, Severity};

/// A wait this long that a signal cut short may well have been a hang.
const SUSPICIOUS_SECONDS: f64 = 30.0;

pub fn check(case: &Case, verdict: &mut Verdict) {
    let ended = case.job.launches.iter().flat_map(|launch| &launch.stalls).filter(|stall| stall.ended);
    if let Some(longest) = ended.map(|stall| stall.seconds).reduce(f64::max) {
        let summary = format!("the job made no progress for {longest:.0} s, and then went on");
        verdict.findings.push(Finding::new("stall-ended", Severity::Note, summary));
    }
    if verdict.has_error()
        || verdict.findings.iter().any(|finding| finding.undecided)
        || case.job.source() != Some(Source::Journal)
    {
        return;
    }
    let unfinished: Vec<usize> = case
        .job
        .everyone()
        .filter(|&who| {
            case.standings[who] != Standing::Finished || case.has_stalled(who) && case.trace(who).ending.is_none()
        })
        .collect();
    let stalled = case.job.launches.iter().any(|launch| {
        launch.standing_stall().is_some() && (launch.job_status != Some(0) || launch.killed_at.is_some())
    });
    if stalled {
        verdict.findings.push(stall(case));
    } else if case.job.launches.is_empty()
        && !unfinished.is_empty()
        && unfinished.iter().all(|&who| case.has_stalled(who))
    {
        // Only `tracediff run` sees whether quiet ranks are idle, or busy with something that is not recorded.
        verdict.findings.push(Finding { severity: Severity::Warning, undecided: true, ..stall(case) });
    } else if unfinished.iter().any(|&who| !case.trace(who).limits.cut)
        && case.job.launches.iter().all(|launch| launch.job_status != Some(0) || case.was_interrupted())
    {
        verdict.findings.push(stop(case));
    }
}

fn stall(case: &Case) -> Finding {
    let points: Vec<Point> =
        case.job.everyone().filter(|&who| !case.last_stack(who).is_empty()).map(Point::end).collect();
    let seconds = case.job.everyone().filter_map(|who| case.quiet_seconds(who)).reduce(f64::min).unwrap_or(0.0);
    let summary = format!("the job has made no progress for {seconds:.0} s, though no rank waits for another");
    let mut finding = Finding::new("job-stalled", Severity::Error, summary);
    finding.suspect_ranks = case.ranks_at(&points);
    finding.sides = case.sides_by(points.iter().copied(), |point| {
        let frame = &case.last_stack(point.who)[0];
        format!("in {} ({})", frame.function, location(frame))
    });
    finding.causes = causes::at(case, &points, 3);
    finding
}

fn stop(case: &Case) -> Finding {
    let told = case.was_interrupted() || case.standings.contains(&Standing::Stopped);
    let how = if told {
        "the job was told to stop"
    } else {
        "the job was still running, or all its ranks were killed at once"
    };
    let late: Vec<usize> = case.waits.ends().filter(|&who| !case.standings[who].is_gone()).collect();
    let waiting = case.waits.blocked_by(&late);
    let waited = waiting.iter().filter_map(|&who| case.quiet_seconds(who)).reduce(f64::max).unwrap_or(0.0);
    let mut finding = Finding::new("interrupted", Severity::Note, format!("{how}; up to then the ranks agreed"));
    if waited >= 1.0 {
        let short = !waiting.iter().any(|&who| case.has_stalled(who));
        let (waiting, late_ranks) = (named(&case.job.ranks(waiting)), case.job.ranks(late.iter().copied()));
        let remark = if short { ", which is less than --stall-after" } else { "" };
        let detail = format!("{waiting} had waited {waited:.0} s for {}{remark}", named(&late_ranks));
        if waited >= SUSPICIOUS_SECONDS {
            finding = Finding { suspect_ranks: late_ranks, ..Finding::undecided("interrupted", finding.summary) };
        }
        finding.details.push(detail);
        finding.causes = causes::at(case, &late.into_iter().map(Point::end).collect::<Vec<_>>(), 1);
    }
    finding
}
