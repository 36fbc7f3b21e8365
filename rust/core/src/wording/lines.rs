//! Lines of the user's code, and what the ranks did there.

use super::phrases::ranks;
use super::{calls, libraries, sides, values};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Action, Carrier, Link, LinkKind, Way};
use crate::model::{CallRef, Job, Line};
use crate::report::{self, Role};
use crate::syntax::source_lines;

const MOST_CODE_CHARACTERS: usize = 300;

/// A line as it was recorded, without its indent.
pub fn code(job: &Job, line: &Line) -> Option<String> {
    let source = job
        .source_text(&line.file)
        .filter(|source| !source.is_empty())?;
    let text = source_lines(source).nth((line.line as usize).checked_sub(1)?)?;
    Some(text.trim().chars().take(MOST_CODE_CHARACTERS).collect())
}

pub fn cause(job: &AlignedJob, link: &Link) -> report::Cause {
    let way = |way: &Way| report::Way {
        ranks: job.ranks(&way.traces),
        text: action(job, link, way),
        line: way.to,
    };
    report::Cause {
        file: link.at.file.to_string(),
        line: link.at.line,
        code: code(job, &link.at),
        role: role(link.kind),
        ways: link
            .ways
            .iter()
            .filter(|way| !way.is_past)
            .map(way)
            .collect(),
        values: values::of_link(job, link),
    }
}

pub fn link(job: &AlignedJob, link: &Link) -> report::Link {
    let ending = if link.record_ends {
        "; the record no longer shows where that was set"
    } else {
        ""
    };
    report::Link {
        text: format!("{}{ending}", sentence(job, link)),
        cause: cause(job, link),
    }
}

fn role(kind: LinkKind) -> Role {
    match kind {
        LinkKind::Branch | LinkKind::LoneBranch | LinkKind::WithinLine | LinkKind::Hook => {
            Role::Branch
        }
        LinkKind::Loop | LinkKind::LoopOrder => Role::Loop,
        LinkKind::Raised | LinkKind::Caught | LinkKind::CleanUp => Role::Exception,
        LinkKind::Library | LinkKind::Threads | LinkKind::Assignment | LinkKind::Call => Role::Call,
        LinkKind::Stop => Role::Stop,
    }
}

fn sentence(job: &AlignedJob, link: &Link) -> String {
    let told = |way: &Way| {
        if let Action::Found(outcome) = way.action {
            let place = if way.is_past {
                "the time before".into()
            } else {
                format!("on {}", ranks(job, &way.traces))
            };
            return format!("{outcome} {place}");
        }
        let who = if way.is_past {
            "the time before it".into()
        } else {
            ranks(job, &way.traces)
        };
        format!("{who} {}", action(job, link, way))
    };
    let ways = link
        .ways
        .iter()
        .map(told)
        .collect::<Vec<_>>()
        .join(", and ");
    let ways = match link.ways.first().map(|way| &way.action) {
        Some(Action::Found(_)) => format!("the condition was {ways}"),
        _ => ways,
    };
    let carrier = link.carrier.as_ref().map(|carrier| match carrier {
        Carrier::Variable(name) | Carrier::Context(name) => format!("`{name}`"),
        Carrier::Result(function) => format!("what {function}() returned"),
    });
    let fact = match link.kind {
        _ if matches!(link.carrier, Some(Carrier::Context(_))) => {
            return "a condition in this line chose the context manager that the call ran in"
                .into();
        }
        LinkKind::Assignment => {
            return format!("{} got its value here", carrier.unwrap_or_default());
        }
        LinkKind::LoneBranch => format!("{ways}, and no other rank tested it"),
        LinkKind::Library => format!("within this call {ways}"),
        LinkKind::Threads => format!("two threads share the group: {ways}"),
        _ if ways.is_empty() => "a condition within this line tested different values".into(),
        _ => ways,
    };
    carrier.map_or(fact.clone(), |carrier| {
        format!("{fact}, which changed {carrier}")
    })
}

fn action(job: &AlignedJob, link: &Link, way: &Way) -> String {
    match &way.action {
        Action::Went => way
            .to
            .map_or("returned".into(), |line| format!("went to line {line}")),
        Action::Found(outcome) => format!("the condition was {outcome}"),
        Action::StoodInside(true) => "stood inside this block".into(),
        Action::StoodInside(false) => "stood outside this block".into(),
        Action::WentRoundAgain => "began another turn of the loop".into(),
        Action::LeftTheLoop => "left the loop".into(),
        Action::Raised { name, message } if message.is_empty() => format!("raised {name}"),
        Action::Raised { name, message } => format!("raised {name}: {}", sides::reason(message)),
        Action::Caught { name, from } => format!("caught {name} from line {from}"),
        Action::CleanedUpAfter(name) => {
            format!("came here to clean up, with the {name} not yet handled")
        }
        Action::Entered(function) => format!("entered {function}()"),
        Action::DidNotEnter(function) => format!("did not enter {function}()"),
        Action::Called(None) => "issued nothing".into(),
        Action::Called(Some(call)) => called(job, link, *call),
        Action::HadKey(key) => format!("had {} = {}", key.variable, key.value),
    }
}

fn called(job: &AlignedJob, link: &Link, call: CallRef) -> String {
    let op = job.call(call).op().name();
    if link.kind == LinkKind::Threads {
        let thread = if job.is_by_other_thread(call) {
            "a second"
        } else {
            "the main"
        };
        return format!("issued {op} from {thread} thread");
    }
    let other = link.ways.iter().find_map(|way| match way.action {
        Action::Called(other) => other.filter(|&other| other != call),
        _ => None,
    });
    match (
        libraries::way_apart(job, &link.at, call, other),
        &job.call(call).site().purpose,
    ) {
        (_, Some(purpose)) => format!("issued {op} for {}", calls::purpose(purpose)),
        (Some(function), None) => format!("issued {op} through {function}"),
        (None, None) => format!("issued {op}"),
    }
}
